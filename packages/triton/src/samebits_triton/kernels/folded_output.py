"""From a folded product's int32 sums to its result (folded_matmul.output)."""

from typing import NamedTuple

import triton
import triton.language as tl

from samebits.backend import Array
from samebits_triton.kernels import floats, overlap, tiles
from samebits_triton.kernels.folding import ROWS
from samebits_triton.kernels.matmul_blocks import WORKSPACE_FILL, store_result
from samebits_triton.kernels.terms import WEIGHT_FILL


class Output(NamedTuple):
    out: Array
    """If it is int32, it takes the sums themselves."""
    steps: Array
    rows: Array
    bias: Array


@triton.jit
def store(
    to: Output,
    sums: tl.tensor,
    out_row: tl.tensor,
    x_row: tl.tensor,
    in_rows: tl.tensor,
    feature: tl.tensor,
    n: tl.tensor,
    expert: tl.tensor,
    known: tl.tensor,
    PTX: tl.constexpr,
) -> None:
    """An `expert` that is not `known` reads nothing and gives NaN (grouped_matmul.range)."""
    out, in_out = to.out + out_row.to(tl.int64) * n + feature, in_rows & (feature < n)
    expert, readable = tl.cast(expert, tl.int64), tl.where(known, n, 0)
    row = to.rows + 2 * (expert * tl.cdiv(n, ROWS) * ROWS + feature)
    if out.dtype.element_ty.is_int():
        row_factor = tl.load(row, feature < readable, WEIGHT_FILL)
        tl.store(out, tl.where(row_factor == 0.0, 0, sums), in_out)
    else:
        dw = floats.nan_unless(known, tl.load(row + 1, feature < readable, WEIGHT_FILL))
        # The 0 from the sums gives Dx their layout. Otherwise all of Dx * Dw would change threads.
        dx = floats.from_bits(floats.bits_of(tl.load(to.steps + x_row)) | (sums & 1) >> 1)
        y = sums.to(tl.float32) * (dx * dw)
        bias = None if to.bias is None else to.bias + expert * n
        store_result(out, y, bias, feature, readable, in_out, PTX)


@triton.jit(do_not_specialize=["m", "splits", "expert_count", "sharing"])
def add_partial_sums(
    partials: tl.tensor,
    to: Output,
    experts: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    splits: tl.tensor,
    expert_count: tl.tensor,
    sharing: tl.tensor,
    FEATURES: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
    PTX: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """`partials` is splits by m by n. `sharing` rows of the result have one row of x."""
    row, feature = tiles.output_run(n, FEATURES)
    overlap.wait_for_earlier(OVERLAP)
    sums = tl.zeros((FEATURES,), tl.int32)
    # Unrolled, so that all the loads are in flight at once.
    for i in tl.static_range(MOST_SPLITS):
        in_partials = (feature < n) & (i < splits)
        sums += tl.load(partials + (i * m + row) * n + feature, in_partials, WORKSPACE_FILL)
    if experts is None:
        store(to, sums, row, row, True, feature, n, 0, True, PTX)
    else:
        expert = tl.load(experts + row)
        known = (expert >= 0) & (expert < expert_count)
        store(to, sums, row, row.to(tl.int32) // sharing, True, feature, n, expert, known, PTX)
