"""A folded product for one token, whose time is that of reading the weight.

A program takes a tile of rows and all of K, which its warps share, so no second kernel has to add
parts. The weight goes from memory to registers, and is multiplied there without the tensor cores.
"""

import triton
import triton.language as tl

from samebits.backend import Request
from samebits.folding.tiling import k_tiles
from samebits.formats.layout import ceil_div
from samebits_triton import static, tuning
from samebits_triton.kernels import folded_output, folding, overlap, words
from samebits_triton.kernels.fold_activations import Folded
from samebits_triton.kernels.folded_output import Output
from samebits_triton.kernels.folding import COLUMNS, ROWS, RUN
from samebits_triton.launch import Launch


@triton.jit
def _run_of_x(codes: tl.tensor) -> tl.tensor:
    """Loads its 8 words. With a single load, Triton would give the halves to two threads."""
    half = codes.to(tl.pointer_type(tl.int32)) + tl.arange(0, 4)
    halves = tl.permute(tl.join(tl.load(half), tl.load(half + 4)), (0, 1, 3, 2))
    return tl.reshape(halves, (codes.numel, 1, 8))


@triton.jit(do_not_specialize=["blocks"])
def matvec(
    x: Folded,
    tiles: tl.tensor,
    to: Output,
    n: tl.tensor,
    blocks: tl.tensor,
    TILING: tl.constexpr,
    WARPS: tl.constexpr,
    PTX: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row_tile, row_tiles = tl.program_id(0), tl.cdiv(n, ROWS)
    overlap.wait_for_earlier(OVERLAP)

    at = folding.threads(to.rows, row_tile, row_tile + 1, WARPS * ROWS, TILING)
    warp = tl.arange(0, 32 * WARPS)[:, None, None] >> 5
    sums = tl.zeros((32 * WARPS, 2, 1), tl.int32)
    for first in range(0, blocks, WARPS):
        # The last block stands in for those past it, with a multiplier of 0.
        block = tl.minimum(first + warp, blocks - 1)
        weight = folding.address(tiles, block, row_tile, row_tiles, TILING)
        w8 = folding.fold_runs(weight, at, TILING, PTX)
        qx = _run_of_x(x.codes + block * COLUMNS + (at.lane & 3) * RUN)
        multiplier = tl.where(first + warp < blocks, tl.load(x.multipliers + block), 0)
        sums += tl.sum(words.dp4a(w8, qx, PTX), 2, keep_dims=True) * multiplier

    sums = tl.sum(tl.sum(tl.reshape(sums, (WARPS, 8, 4, 2)), 2), 0)  # Warp, g, run, half.
    feature = row_tile * ROWS + tl.arange(0, 8)[:, None] + 8 * tl.arange(0, 2)
    folded_output.store(to, sums, tl.full((), 0, tl.int32), 0, True, feature, n, 0, True, PTX)


def plan(request: Request, launch: Launch, x: Folded, to: Output) -> None:
    n, blocks = request.sizes["N"], k_tiles(request.sizes["K"])
    warps = tuning.one_token_warps(n, blocks, launch.interpreted)
    launch(
        matvec,
        ceil_div(n, ROWS.value),
        *(x, request.buffers["tiles"], to, n, blocks),
        TILING=static.tiling_of(request.tiling),
        WARPS=warps,
        num_warps=warps,
    )
