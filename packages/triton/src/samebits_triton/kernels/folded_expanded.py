"""A folded product for many tokens: the weight is folded once, and a plain int8 GEMM follows.

The tokens are the left operand of the dot, so a thread needs the ratios of only a few of them.
There is one accumulator, in units of the current block's multiplier (folded_matmul.sum).
"""

import triton
import triton.language as tl

from samebits.backend import Extent, Request, Workspace
from samebits.folding.tiling import k_tiles
from samebits.formats.layout import ceil_div
from samebits_triton import static, tuning
from samebits_triton.kernels import folded_output, folding, overlap, tiles
from samebits_triton.kernels.fold_activations import Folded
from samebits_triton.kernels.folded_output import Output
from samebits_triton.kernels.folding import COLUMNS, ROWS
from samebits_triton.launch import Launch


@triton.jit
def expand(
    weight: tl.tensor,
    rows: tl.tensor,
    expanded: tl.tensor,
    n: tl.tensor,
    TILING: tl.constexpr,
    FEATURES: tl.constexpr,
    PTX: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """`expanded` is K tiles by N by their columns, in operand order."""
    overlap.wait_for_earlier(OVERLAP)
    block, feature = tiles.output_run(n, FEATURES)
    first_tile = tl.program_id(0) % tl.cdiv(n, FEATURES) * (FEATURES // ROWS)
    row_tiles = tl.cdiv(n, ROWS)
    at = folding.threads(rows, first_tile, row_tiles, FEATURES, TILING)
    w8 = folding.fold(
        folding.address(weight, block, first_tile, row_tiles, TILING), at, TILING, PTX
    )
    target = expanded + (block * n + feature[:, None]) * COLUMNS + tl.arange(0, COLUMNS)
    tl.store(target, w8, feature[:, None] < n)


@triton.jit(do_not_specialize=["m", "blocks"])
def matmul_expanded(
    x: Folded,
    expanded: tl.tensor,
    to: Output,
    m: tl.tensor,
    n: tl.tensor,
    blocks: tl.tensor,
    TOKENS: tl.constexpr,
    FEATURES: tl.constexpr,
    STAGES: tl.constexpr,
    INDEX: tl.constexpr,
    PTX: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token, feature = tiles.matmul_tile(tl.program_id(0), m, n, TOKENS, FEATURES, INDEX)
    token, feature, column = token[:, None], feature[None, :], tl.arange(0, COLUMNS)
    # Rows past the end repeat the last one and are not stored.
    x_row = tl.minimum(token, m - 1)
    in_x = x_row * blocks * COLUMNS + column[None, :]
    in_weight = tl.minimum(feature, n - 1) * COLUMNS + column[:, None]
    overlap.wait_for_earlier(OVERLAP)

    sums = tl.zeros((TOKENS, FEATURES), tl.int32)
    for step in tl.range(blocks, num_stages=STAGES):
        block = tl.cast(step, INDEX)
        qx = tl.load(x.codes + block * COLUMNS + in_x)
        w8 = tl.load(expanded + block * n * COLUMNS + in_weight)
        sums *= tl.load(x.ratios + block * m + x_row)
        sums = tl.dot(qx, w8, sums, out_dtype=tl.int32)
    sums *= tl.load(x.multipliers + x_row * blocks + blocks - 1)
    folded_output.store(to, sums, token, x_row, token < m, feature, n, 0, True, PTX)


def plan(
    request: Request,
    work: Workspace,
    launch: Launch,
    tile: tuning.FoldedTile,
    x: Folded,
    to: Output,
) -> None:
    m, n, blocks = request.tokens, request.sizes["N"], k_tiles(request.sizes["K"])
    (expanded,) = work.take({"expanded": Extent((blocks, n, COLUMNS.value), "int8")}).values()
    features, warps = tuning.EXPAND_TILE
    launch(
        expand,
        blocks * ceil_div(n, features),
        *(request.buffers["tiles"], to.rows, expanded, n),
        TILING=static.tiling_of(request.tiling),
        FEATURES=features,
        num_warps=warps,
    )
    launch(
        matmul_expanded,
        ceil_div(m, tile.tokens) * ceil_div(n, tile.features),
        *(x, expanded, to, m, n, blocks),
        TOKENS=tile.tokens,
        FEATURES=tile.features,
        STAGES=tile.stages,
        INDEX=tl.int32 if max(x.codes.nbytes, expanded.nbytes) < 2**31 else tl.int64,
        num_warps=tile.warps,
        num_stages=tile.stages,
        maxnreg=tile.registers,
    )
