"""A folded product that folds the weight in registers, for few tokens and for experts.

A program takes FEATURES rows of the weight, TOKENS rows of x, and one of `splits` parts of K. The
weight is the left operand of the dot, which tensor cores read from registers. There is one
accumulator, in units of the current block's multiplier (folded_matmul.sum).
"""

import triton
import triton.language as tl

from samebits.backend import Extent, Request, Workspace
from samebits.folding.tiling import k_tiles
from samebits.formats.layout import ceil_div
from samebits_triton import static, tuning
from samebits_triton.kernels import folded_output, folding, lookups, overlap
from samebits_triton.kernels.fold_activations import Folded
from samebits_triton.kernels.folded_output import Output, add_partial_sums
from samebits_triton.kernels.folding import COLUMNS, ROWS
from samebits_triton.kernels.routing import Routes
from samebits_triton.launch import Launch


@triton.jit
def _ratios(pointers: tl.tensor, FEATURES: tl.constexpr, WARPS: tl.constexpr) -> tl.tensor:
    """In a load with fewer values than threads, Triton has each thread fetch all that it needs.

    So this loads a copy for every thread, which then keeps only one address.
    """
    TOKENS: tl.constexpr = pointers.numel
    COPIES: tl.constexpr = max(32 * WARPS // TOKENS, 1)
    copies = tl.load(pointers + tl.zeros((COPIES, 1), tl.int32))[None, :, :]
    every = tl.broadcast_to(copies, (FEATURES // COPIES, COPIES, TOKENS))
    return tl.reshape(every, (FEATURES, TOKENS))


@triton.jit(do_not_specialize=["m", "x_rows", "blocks", "groups", "splits", "expert_count"])
def matmul_packed(
    x: Folded,
    tiles: tl.tensor,
    routes: Routes,
    to: Output,
    partials: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    x_rows: tl.tensor,
    blocks: tl.tensor,
    groups: tl.tensor,
    splits: tl.tensor,
    expert_count: tl.tensor,
    TILING: tl.constexpr,
    TOKENS: tl.constexpr,
    FEATURES: tl.constexpr,
    WARPS: tl.constexpr,
    STAGES: tl.constexpr,
    PTX: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The result has m rows, in `groups` tiles. With `partials`, the sums go there."""
    program, feature_tiles = tl.program_id(0), tl.cdiv(n, FEATURES)
    split, tile = program // (groups * feature_tiles), program % (groups * feature_tiles)
    first_block, end_block = split * blocks // splits, (split + 1) * blocks // splits
    row_tiles = tl.cdiv(n, ROWS)
    overlap.wait_for_earlier(OVERLAP)
    # Neighbours share the weight, or with experts their rows of x.
    if routes.experts is None:
        group, first_tile = tile % groups, tile // groups * (FEATURES // ROWS)
        expert, known, start, end = 0, True, group.to(tl.int64) * TOKENS, m
    else:
        group, first_tile = tile // feature_tiles, tile % feature_tiles * (FEATURES // ROWS)
        if routes.groups is None:
            expert, start, end = tl.load(routes.experts + group), group, group + 1
        else:
            entry = routes.groups + 3 * group.to(tl.int64)
            expert, start, end = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
            if start >= end:
                return
        known = (expert >= 0) & (expert < expert_count)

    # The last row stands in for those past it, so that only the store needs their mask.
    place = start + tl.arange(0, TOKENS)[None, :]
    out_row = tl.minimum(place, end - 1)
    if routes.order is not None:
        out_row = lookups.large(routes.order, out_row, PTX)
    x_row = (out_row if routes.experts is None else out_row // (m // x_rows)).to(tl.int64)

    sums = tl.zeros((FEATURES, TOKENS), tl.int32)
    if known:
        matrix = tl.cast(expert, tl.int64) * row_tiles
        at = folding.threads(to.rows + matrix * (2 * ROWS), first_tile, row_tiles, FEATURES, TILING)
        tiles += matrix * blocks * TILING.tile_bytes
        codes = x.codes + x_row * blocks * COLUMNS + tl.arange(0, COLUMNS)[:, None]
        weight = folding.address(tiles, first_block, first_tile, row_tiles, TILING)
        weight_step = tl.cast(row_tiles, tl.int64) * (TILING.tile_bytes // 4)
        ratios = x.ratios + first_block.to(tl.int64) * x_rows
        # Stages given to the loop, not the kernel, prefetch more than the dot's own operands.
        for block in tl.range(first_block, end_block, num_stages=STAGES):
            w8 = folding.fold(weight, at, TILING, PTX)
            sums *= _ratios(ratios + x_row, FEATURES, WARPS)
            sums = tl.dot(w8, tl.load(codes + block * COLUMNS), sums, out_dtype=tl.int32)
            weight += weight_step
            ratios += x_rows
        sums *= tl.load(x.multipliers + x_row * blocks + end_block - 1)

    feature = first_tile // (FEATURES // ROWS) * FEATURES + tl.arange(0, FEATURES)[:, None]
    if partials is None:
        folded_output.store(to, sums, out_row, x_row, place < end, feature, n, expert, known, PTX)
    else:
        target = partials + (split.to(tl.int64) * m + out_row) * n + feature
        tl.store(target, sums, (place < end) & (feature < n))


def plan(
    request: Request,
    work: Workspace,
    launch: Launch,
    tile: tuning.FoldedTile,
    x: Folded,
    to: Output,
    routes: Routes,
) -> None:
    sizes, m = request.sizes, request.tokens
    n, expert_count, groups = sizes["N"], sizes.get("E", 0), ceil_div(m, tile.tokens)
    if routes.experts is not None:
        m = sizes["M"] * sizes["T"]
        groups = m if routes.groups is None else routes.groups.shape[0]
    partials = None
    if tile.splits > 1:
        (partials,) = work.take({"partials": Extent((tile.splits, m, n), "int32")}).values()
    launch(
        matmul_packed,
        groups * ceil_div(n, tile.features) * tile.splits,
        *(x, request.buffers["tiles"], routes, to, partials, m, n, request.tokens),
        *(k_tiles(sizes["K"]), groups, tile.splits, expert_count),
        TILING=static.tiling_of(request.tiling),
        TOKENS=tile.tokens,
        FEATURES=tile.features,
        WARPS=tile.warps,
        STAGES=tile.stages,
        num_warps=tile.warps,
        num_stages=tile.stages,
        maxnreg=tile.registers,
    )
    if partials is not None:
        features = tuning.SUM_TILE_FEATURES
        launch(
            add_partial_sums,
            m * ceil_div(n, features),
            *(partials, to, routes.experts, m, n, tile.splits, expert_count, m // request.tokens),
            FEATURES=features,
            MOST_SPLITS=triton.next_power_of_2(tile.splits),
        )
