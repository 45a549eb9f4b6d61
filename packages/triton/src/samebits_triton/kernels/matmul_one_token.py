"""matmul of one token, for a weight that is summed by blocks (matmul.term, matmul.order).

A dot is at least 8 tokens wide, so one token would waste most of it. Here the slices of x take the
place of the tokens, and each slice of a feature is a row of its own. Only a row's product with the
same slice of x is wanted. A program so has all the slices' sums and adds them itself, which saves
the workspace and the second kernel of `matmul_blocks`.
"""

import triton
import triton.language as tl

from samebits.backend import Request
from samebits.formats.layout import ceil_div
from samebits_triton import static, tables, tuning
from samebits_triton.kernels import overlap, searches, terms
from samebits_triton.kernels.matmul_blocks import SLICES, UNIT, is_regular, store_result
from samebits_triton.launch import Launch


@triton.jit
def _slice_columns(index: tl.tensor, k: tl.tensor) -> tl.tuple:
    """The first column of a slice, and how many it has."""
    units = tl.cdiv(k, UNIT)
    start = index * units // SLICES * UNIT
    return start, tl.minimum((index + 1) * units // SLICES * UNIT, k) - start


@triton.jit
def matmul_one_token(
    x: static.Fields,
    weight: static.Fields,
    levels: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    FORMAT: tl.constexpr,
    FEATURES: tl.constexpr,
    STEP: tl.constexpr,
    RAGGED: tl.constexpr,
    REGULAR: tl.constexpr,
    STAGES: tl.constexpr,
    PTX: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """RAGGED says that the slices are not all equally long."""
    INDEX: tl.constexpr = tl.int32 if REGULAR else tl.int64
    first_feature, row = tl.program_id(0).to(INDEX) * FEATURES, tl.arange(0, SLICES * FEATURES)
    row_slice, x_slice = row // FEATURES, tl.arange(0, SLICES)
    feature = first_feature + row % FEATURES
    if not REGULAR:
        feature = tl.minimum(feature, n - 1)
    origin, row_columns = _slice_columns(row_slice.to(INDEX), k)
    x_origin, x_columns = _slice_columns(x_slice.to(INDEX), k)
    x_first_block = x_origin // FORMAT.x_block_elems
    rows = terms.Tile(
        x, weight, levels, x_first_block, None, None, feature, n, k, origin, row_columns, x_columns
    )
    longest = tl.minimum(tl.cdiv(k, SLICES * UNIT) * UNIT, k)
    overlap.wait_for_earlier(OVERLAP)

    sums = tl.zeros((SLICES * FEATURES, SLICES), tl.float32)
    for step in tl.range(tl.cdiv(longest, STEP), num_stages=STAGES):
        sums = terms.add_terms(sums, rows, step * STEP, STEP, FORMAT, RAGGED, REGULAR, False, PTX)

    # All but one of the addends are +0, and a slice's sum is never -0, so their order is free.
    wanted = tl.sum(tl.where(row_slice[:, None] == x_slice, sums, 0.0), 1)
    by_feature = tl.trans(tl.reshape(wanted, (SLICES, FEATURES)))
    total = searches.add_in_order(tl.zeros((FEATURES,), tl.float32), by_feature)
    feature = first_feature + tl.arange(0, FEATURES)
    store_result(out + feature, total, bias, feature, n, feature < n, PTX)


def plan(request: Request, launch: Launch, tile: tuning.MatmulTile) -> None:
    buffers = request.buffers
    encoding, (n, k) = request.layout.encoding, request.layout.shape
    if not launch.interpreted:  # The interpreter pays per program, not per row.
        tile = tile._replace(features=tile.features // SLICES.value)
    launch(
        matmul_one_token,
        ceil_div(n, tile.features),
        static.planes_of(request.activation.encoding, buffers, "x."),
        static.weight_of(encoding, buffers),
        tables.levels(encoding, request.place.device),
        *(buffers.get("bias"), buffers["out"], n, k),
        FORMAT=static.format_of(encoding),
        FEATURES=tile.features,
        STEP=tile.step_elems,
        RAGGED=k % (SLICES.value * UNIT.value) > 0,
        REGULAR=is_regular(1, n, k, tile),
        STAGES=tile.stages,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
