"""matmul, for every weight that is summed by blocks (matmul.term, matmul.order).

A program takes FEATURES rows of the weight and TOKENS rows of x. The weight is the left operand of
the dot, which tensor cores read from registers, so its codes are unpacked where they are used, and
a few tokens waste little of the narrow right operand.

For prefill, a program walks all of K. For decode there would be too few programs to keep memory
busy, so each takes one slice (SPLIT) and `add_slices` adds their sums in order.
"""

import triton
import triton.language as tl

from samebits import spec
from samebits.backend import Extent, Request, Workspace
from samebits.formats.layout import ceil_div
from samebits_triton import static, tables, tuning
from samebits_triton.kernels import floats, overlap, terms, tiles
from samebits_triton.launch import Launch

_SPEC = spec.load()
UNIT = tl.constexpr(_SPEC.matmul.unit_elems)
SLICES = tl.constexpr(_SPEC.matmul.slices)
BIAS_FILL = tl.constexpr(_SPEC.fill("matmul", "bias"))
WORKSPACE_FILL = tl.constexpr(_SPEC.arithmetic.workspace_fill)


@triton.jit
def store_result(
    out: tl.tensor,
    total: tl.tensor,
    bias: tl.tensor,
    feature: tl.tensor,
    n: tl.tensor,
    in_out: tl.tensor,
    PTX: tl.constexpr,
) -> None:
    if bias is not None:
        addend = floats.flush(floats.upcast(tl.load(bias + feature, feature < n, BIAS_FILL)))
        total = floats.flush(total + addend)
    tl.store(out, floats.downcast(total, out.dtype.element_ty, PTX), in_out)


@triton.jit(do_not_specialize=["m", "row_blocks"])
def stage_factors(
    x: static.Fields,
    staged: static.Fields,
    m: tl.tensor,
    pitch: tl.tensor,
    row_blocks: tl.tensor,
    TOKENS: tl.constexpr,
    BLOCKS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """x's scales and sums as a term reads them (matmul.floor), with a row of `pitch` per block.

    In prefill a thread needs those of many tokens, which would cost it more than its terms.
    """
    overlap.wait_for_earlier(OVERLAP)
    token, block = tiles.matmul_tile(tl.program_id(0), pitch, row_blocks, TOKENS, BLOCKS, tl.int64)
    token, block = token[:, None], block[None, :]
    source, target = tl.minimum(token, m - 1) * row_blocks + block, block * pitch + token
    scale = tl.load(x.scale + source, block < row_blocks, terms.X_FILL)
    tl.store(staged.scale + target, floats.read_factor(scale), block < row_blocks)
    if staged.sum is not None:
        block_sum = tl.load(x.sum + source, block < row_blocks, terms.X_FILL)
        tl.store(staged.sum + target, floats.read_factor(block_sum), block < row_blocks)


@triton.jit(do_not_specialize=["m", "first_slice", "slice_count", "whole_units"])
def matmul_blocks(
    x: static.Fields,
    weight: static.Fields,
    levels: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    staged_pitch: tl.tensor,
    first_slice: tl.tensor,
    slice_count: tl.tensor,
    whole_units: tl.tensor,
    FORMAT: tl.constexpr,
    TOKENS: tl.constexpr,
    FEATURES: tl.constexpr,
    STEP: tl.constexpr,
    SPLIT: tl.constexpr,
    RAGGED: tl.constexpr,
    REGULAR: tl.constexpr,
    CROSSING: tl.constexpr,
    STAGES: tl.constexpr,
    PTX: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """With SPLIT, `out` is the workspace of SLICES by M by N sums.

    With a `slice_count` too, the k columns are so many slices from `first_slice` on, of a K of
    `whole_units`, and `out` is their M by slices by N sums (matmul.slice_sums).
    """
    tl.static_assert(UNIT % STEP == 0 and STEP % FORMAT.x_block_elems == 0)
    tl.static_assert(STEP % FORMAT.k_tile_elems == 0)
    tl.static_assert(FORMAT.sub_block_elems * FORMAT.terms_per_block % FORMAT.x_block_elems == 0)
    INDEX: tl.constexpr = tl.int32 if REGULAR else tl.int64
    UNIT_STEPS: tl.constexpr = UNIT // STEP
    units, steps = tl.cdiv(k, UNIT), tl.cdiv(k, STEP)
    if SPLIT:
        # These programs are short, so they find their tile with a single division.
        program = tl.program_id(0).to(tl.uint32)
        feature_tiles = tl.cast(tl.cdiv(n, FEATURES), tl.uint32)
        sweep = program // feature_tiles
        if slice_count is None:
            count, first = tl.cast(SLICES, tl.uint32), 0
        else:
            count, first, units = slice_count.to(tl.uint32), first_slice, whole_units
        slice_index = (sweep % count).to(tl.int32)
        token = (sweep // count).to(INDEX) * TOKENS + tl.arange(0, TOKENS)
        feature = (program % feature_tiles).to(INDEX) * FEATURES + tl.arange(0, FEATURES)
        skipped = first * units // SLICES
        first_step = ((first + slice_index) * units // SLICES - skipped) * UNIT_STEPS
        end_step = ((first + slice_index + 1) * units // SLICES - skipped) * UNIT_STEPS
        end_step = tl.minimum(end_step, steps)
    else:
        first_step, end_step = 0, steps
        token, feature = tiles.matmul_tile(tl.program_id(0), m, n, TOKENS, FEATURES, INDEX)
    overlap.wait_for_earlier(OVERLAP)

    x_first_block = tl.minimum(token, m - 1) * tl.cdiv(k, FORMAT.x_block_elems)
    row = feature if REGULAR else tl.minimum(feature, n - 1)
    rows = terms.Tile(x, weight, levels, x_first_block, token, staged_pitch, row, n, k, None, k, k)

    total = tl.zeros((FEATURES, TOKENS), tl.float32)
    slice_sum = tl.zeros((FEATURES, TOKENS), tl.float32)
    next_slice_step = 0
    # Stages given to the loop, not the kernel, prefetch the scales as well as the dot's operands.
    for step in tl.range(first_step, end_step, num_stages=STAGES):
        if not SPLIT:
            # One loop for all slices keeps the pipeline of loads full.
            if step == next_slice_step:
                total += slice_sum
                slice_sum = tl.zeros((FEATURES, TOKENS), tl.float32)
                # The first slice that starts after this unit. Those before it are empty.
                following = tl.cdiv((step // UNIT_STEPS + 1) * SLICES, units)
                next_slice_step = following * units // SLICES * UNIT_STEPS
        slice_sum = terms.add_terms(
            slice_sum, rows, step * STEP, STEP, FORMAT, RAGGED, REGULAR, CROSSING, PTX
        )

    in_out = (feature[:, None] < n) & (token[None, :] < m)
    if slice_count is not None:
        row = token[None, :] * slice_count + slice_index
        store_result(out + row * n + feature[:, None], slice_sum, None, None, n, in_out, PTX)
    elif SPLIT:
        row = slice_index.to(INDEX) * m + token[None, :]
        tl.store(out + row * n + feature[:, None], slice_sum, in_out)
    else:
        result = out + token[None, :] * n + feature[:, None]
        store_result(result, total + slice_sum, bias, feature[:, None], n, in_out, PTX)


@triton.jit(do_not_specialize=["m"])
def add_slices(
    partials: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    FEATURES: tl.constexpr,
    PTX: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    overlap.wait_for_earlier(OVERLAP)
    token, feature = tiles.output_run(n, FEATURES)
    total = tl.zeros((FEATURES,), tl.float32)
    for i in tl.static_range(SLICES):
        total += tl.load(partials + (i * m + token) * n + feature, feature < n, WORKSPACE_FILL)
    store_result(out + token * n + feature, total, bias, feature, n, feature < n, PTX)


def is_regular(m: int, n: int, k: int, tile: tuning.MatmulTile) -> bool:
    """Whether the features are whole tiles, and offsets fit 32 bits.

    In decode, finding addresses takes more instructions than the terms do.
    """
    tokens, columns = m + tile.tokens, k + UNIT.value
    largest = max(n * columns, tokens * columns, tokens * n * (SLICES.value if tile.split else 1))
    return n % tile.features == 0 and largest < 2**31


def plan(request: Request, work: Workspace, launch: Launch, tile: tuning.MatmulTile) -> None:
    buffers = request.buffers
    encoding, (n, k), m = request.layout.encoding, request.layout.shape, request.tokens
    bias, out = buffers.get("bias"), buffers["out"]
    tile_count = ceil_div(m, tile.tokens) * ceil_div(n, tile.features)
    x, pitch = static.planes_of(request.activation.encoding, buffers, "x."), None
    if not tile.split:
        # x's factors as f32: the blocks of a row, by the tokens in whole tiles.
        row_blocks, pitch = request.activation.line_blocks, ceil_div(m, tile.tokens) * tile.tokens
        factors = ("scale", "sum") if "minimum" in encoding.fields else ("scale",)
        extent = Extent((row_blocks, pitch), "float32")
        slots = work.take({f"staged.{name}": extent for name in factors})
        staged = static.Fields(scale=slots["staged.scale"], sum=slots.get("staged.sum"))
        if row_blocks:
            blocks = tuning.STAGED_TILE_BLOCKS
            programs = pitch // tile.tokens * ceil_div(row_blocks, blocks)
            arguments = x, staged, m, pitch, row_blocks
            launch(stage_factors, programs, *arguments, TOKENS=tile.tokens, BLOCKS=blocks)
        x = staged._replace(code=x.code)
    cut, adds_later = request.cut, tile.split and request.cut is None
    if adds_later:
        (partials,) = work.take({"partials": Extent((SLICES.value, m, n), "float32")}).values()
    launch(
        matmul_blocks,
        tile_count * (len(cut.slices) if cut else SLICES.value if tile.split else 1),
        x,
        static.weight_of(encoding, buffers),
        tables.levels(encoding, request.place.device),
        *((None, partials) if adds_later else (bias, out)),
        *(m, n, k, pitch),
        *((cut.slices.start, len(cut.slices), cut.units) if cut else (None,) * 3),
        FORMAT=static.format_of(encoding),
        TOKENS=tile.tokens,
        FEATURES=tile.features,
        STEP=tile.step_elems,
        SPLIT=tile.split,
        RAGGED=k % tile.step_elems > 0,
        REGULAR=is_regular(m, n, k, tile),
        STAGES=tile.stages,
        CROSSING=request.layout.blocks_cross_rows,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    if adds_later:
        features = tuning.SUM_TILE_FEATURES
        programs = m * ceil_div(n, features)
        launch(add_slices, programs, partials, bias, out, m, n, FEATURES=features)
