"""matmul, for every weight that is summed by blocks (matmul.term, matmul.order).

A program takes FEATURES rows of the weight and TOKENS rows of x. The weight is the left operand of
the dot, which tensor cores read from registers, so its codes are unpacked where they are used, and
a few tokens waste little of the narrow right operand.

For prefill, a program walks all of K. For decode there would be too few programs to keep memory
busy, so each takes one slice (SPLIT) and `add_slices` adds their sums in order.

Every product and sum of floats below is a step of the spec. None may be fused or reordered.
"""

import triton
import triton.language as tl

from samebits import spec
from samebits.backend import Buffers, Task
from samebits.layout import ceil_div
from samebits_triton import buffers, static, tuning
from samebits_triton.kernels import floats, nibbles, tiles
from samebits_triton.launch import Launch

_SPEC = spec.load()
UNIT = tl.constexpr(_SPEC.matmul.unit_elems)
SLICES = tl.constexpr(_SPEC.matmul.slices)
X_CODE_FILL = tl.constexpr(_SPEC.fill("matmul", "x.codes"))
X_SCALE_FILL = tl.constexpr(_SPEC.fill("matmul", "x.scales"))
WEIGHT_FILL = tl.constexpr(_SPEC.fill("matmul", "weight"))
BIAS_FILL = tl.constexpr(_SPEC.fill("matmul", "bias"))
WORKSPACE_FILL = tl.constexpr(_SPEC.fill("matmul", "workspace"))
# The K of one dot: either nibble of a slab.
PART = tl.constexpr(buffers.SLAB_BYTES)


@triton.jit
def _load_field(
    tile: tl.tensor,
    feature: tl.tensor,
    column: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    FIELD: tl.constexpr,
) -> tl.tensor:
    position = tl.cast(column // FIELD.elems, tl.int64)
    return tl.load(tile + position * n + feature, (feature < n) & (column < k), WEIGHT_FILL)


@triton.jit
def _weight_scale(
    weight: static.Fields,
    feature: tl.tensor,
    column: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    scale = floats.widen(_load_field(weight.scale, feature, column, n, k, FORMAT.scale))
    if FORMAT.sub_scale is not None:
        multiple = _load_field(weight.sub_scale, feature, column, n, k, FORMAT.sub_scale)
        scale *= multiple.to(tl.float32)
    return scale


@triton.jit
def _weight_minimum(
    weight: static.Fields,
    feature: tl.tensor,
    column: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    minimum = floats.read_scale(_load_field(weight.minimum, feature, column, n, k, FORMAT.minimum))
    if FORMAT.sub_minimum is not None:
        multiple = _load_field(weight.sub_minimum, feature, column, n, k, FORMAT.sub_minimum)
        minimum *= multiple.to(tl.float32)
    return minimum


@triton.jit
def _term(dot: tl.tensor, scale: tl.tensor, dx: tl.tensor, PRODUCT: tl.constexpr) -> tl.tensor:
    """The factor floor is far above the scale floor, so it alone decides what reads as zero."""
    dw = floats.read_factor(scale * PRODUCT.factor)
    return dot.to(tl.float32) * (dw[:, None] * dx[None, :])


@triton.jit
def _add_crossing_terms(
    total: tl.tensor,
    dots: tl.tuple,
    scales: tl.tensor,
    dx: tl.tensor,
    feature: tl.tensor,
    column: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    FORMAT: tl.constexpr,
    PRODUCT: tl.constexpr,
) -> tl.tensor:
    """matmul.overlap: the terms of the weight block in which `column` lies, and of the next."""
    block = (feature * k + column) // FORMAT.block_elems
    next_column = (block + 1) * FORMAT.block_elems - feature * k
    has_first = (feature < n) & (column < k)
    has_second = has_first & (next_column < k) & (next_column < column + PRODUCT.x_block_elems)
    total += _term(dots[0], tl.load(scales + block, has_first, WEIGHT_FILL), dx, PRODUCT)
    return total + _term(dots[1], tl.load(scales + block + 1, has_second, WEIGHT_FILL), dx, PRODUCT)


@triton.jit
def _add_step(
    total: tl.tensor,
    x: static.Fields,
    weight: static.Fields,
    token: tl.tensor,
    feature: tl.tensor,
    start: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    FORMAT: tl.constexpr,
    PRODUCT: tl.constexpr,
    STEP: tl.constexpr,
    CROSSING: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    """Adds the terms of STEP columns in order. Past K, codes and scales load as 0 and add 0."""
    X_BLOCK: tl.constexpr = PRODUCT.x_block_elems
    x_blocks = tl.cdiv(k, X_BLOCK)
    lane = tl.arange(0, PART)
    for part in tl.static_range(STEP // PART):
        column = start + part * PART
        block_column = start + part * PART // X_BLOCK * X_BLOCK
        if part * PART % FORMAT.slab_elems == 0:
            slab = tl.cast(column // FORMAT.slab_elems, tl.int64)
            in_weight = (feature[:, None] < n) & (column < k)
            byte = (slab * n + feature[:, None]) * PART + lane[None, :]
            packed = tl.load(weight.code + byte, in_weight, WEIGHT_FILL)
            if FORMAT.slab_elems == PART:
                qw = packed.to(tl.int8, bitcast=True)
            else:
                qw, high = nibbles.split(packed, PRODUCT, PTX)
        else:
            qw = high
        if part * PART % X_BLOCK == 0:
            dot = tl.zeros(total.shape, tl.int32)
            next_dot = tl.zeros(total.shape, tl.int32)
            if FORMAT.zero_point is not None:
                stored = _load_field(
                    weight.zero_point, feature[:, None], column, n, k, FORMAT.zero_point
                )
                zero_point = (stored & FORMAT.largest_code).to(tl.int8)
        if FORMAT.zero_point is not None:
            qw = nibbles.subtract(qw, zero_point, PTX)

        in_x = (token[None, :] < m) & (column + lane[:, None] < k)
        x_code = token[None, :] * x_blocks * X_BLOCK + column + lane[:, None]
        qx = tl.load(x.code + x_code, in_x, X_CODE_FILL)
        if CROSSING:
            offset = ((feature * k + block_column) % FORMAT.block_elems).to(tl.int32)
            in_first = offset[:, None] + part * PART % X_BLOCK + lane[None, :] < FORMAT.block_elems
            next_dot = tl.dot(
                tl.where(in_first, 0, qw).to(tl.int8), qx, next_dot, out_dtype=tl.int32
            )
            qw = tl.where(in_first, qw, 0).to(tl.int8)
        dot = tl.dot(qw, qx, dot, out_dtype=tl.int32)

        if (part + 1) * PART % X_BLOCK == 0:
            x_block = token * x_blocks + block_column // X_BLOCK
            has_x_block = (token < m) & (block_column < k)
            dx = floats.read_factor(tl.load(x.scale + x_block, has_x_block, X_SCALE_FILL))
            if CROSSING:
                total = _add_crossing_terms(
                    total,
                    (dot, next_dot),
                    weight.scale,
                    dx,
                    feature,
                    block_column,
                    n,
                    k,
                    FORMAT,
                    PRODUCT,
                )
            else:
                scale = _weight_scale(weight, feature, block_column, n, k, FORMAT)
                term = _term(dot, scale, dx, PRODUCT)
                if FORMAT.minimum is not None:
                    mw = _weight_minimum(weight, feature, block_column, n, k, FORMAT)
                    x_sum = floats.read_factor(tl.load(x.sum + x_block, has_x_block, X_SCALE_FILL))
                    term -= mw[:, None] * x_sum[None, :]
                total += term
    return total


@triton.jit
def _store_result(
    out: tl.tensor,
    total: tl.tensor,
    bias: tl.tensor,
    feature: tl.tensor,
    n: tl.tensor,
    in_out: tl.tensor,
    PTX: tl.constexpr,
) -> None:
    if bias is not None:
        addend = floats.flush(floats.widen(tl.load(bias + feature, feature < n, BIAS_FILL)))
        total = floats.flush(total + addend)
    tl.store(out, floats.narrow(total, out.dtype.element_ty, PTX), in_out)


@triton.jit(do_not_specialize=["m"])
def matmul_blocks(
    x: static.Fields,
    weight: static.Fields,
    bias: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    FORMAT: tl.constexpr,
    PRODUCT: tl.constexpr,
    TOKENS: tl.constexpr,
    FEATURES: tl.constexpr,
    STEP: tl.constexpr,
    SPLIT: tl.constexpr,
    CROSSING: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    """With SPLIT, `out` is the workspace of SLICES by M by N sums."""
    tl.static_assert(UNIT % STEP == 0 and STEP % PRODUCT.x_block_elems == 0)
    tl.static_assert(STEP % FORMAT.slab_elems == 0)
    tl.static_assert(FORMAT.sub_block_elems % PRODUCT.x_block_elems == 0)
    UNIT_STEPS: tl.constexpr = UNIT // STEP
    units, steps = tl.cdiv(k, UNIT), tl.cdiv(k, STEP)
    if SPLIT:
        tile_count = tl.num_programs(0) // SLICES
        tile, slice_index = tl.program_id(0) % tile_count, tl.program_id(0) // tile_count
        first_step = slice_index * units // SLICES * UNIT_STEPS
        end_step = tl.minimum((slice_index + 1) * units // SLICES * UNIT_STEPS, steps)
    else:
        tile, first_step, end_step = tl.program_id(0), 0, steps
    token, feature = tiles.matmul_tile(tile, m, n, TOKENS, FEATURES)

    total = tl.zeros((FEATURES, TOKENS), tl.float32)
    slice_sum = tl.zeros((FEATURES, TOKENS), tl.float32)
    for step in range(first_step, end_step):
        if not SPLIT:
            # One loop for all slices keeps the pipeline of loads full. A slice starts at unit u if
            # floor(i * units / SLICES) = u for the first i that reaches u.
            unit = step // UNIT_STEPS
            if step == tl.cdiv(unit * SLICES, units) * units // SLICES * UNIT_STEPS:
                total += slice_sum
                slice_sum = tl.zeros((FEATURES, TOKENS), tl.float32)
        slice_sum = _add_step(
            slice_sum,
            x,
            weight,
            token,
            feature,
            step * STEP,
            m,
            n,
            k,
            FORMAT,
            PRODUCT,
            STEP,
            CROSSING,
            PTX,
        )

    in_out = (feature[:, None] < n) & (token[None, :] < m)
    if SPLIT:
        rows = slice_index.to(tl.int64) * m + token[None, :]
        tl.store(out + rows * n + feature[:, None], slice_sum, in_out)
    else:
        result = out + token[None, :] * n + feature[:, None]
        _store_result(result, total + slice_sum, bias, feature[:, None], n, in_out, PTX)


@triton.jit(do_not_specialize=["m"])
def add_slices(
    partials: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    FEATURES: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    token, feature = tiles.output_run(n, FEATURES)
    total = tl.zeros((FEATURES,), tl.float32)
    for i in tl.static_range(SLICES):
        total += tl.load(partials + (i * m + token) * n + feature, feature < n, WORKSPACE_FILL)
    _store_result(out + token * n + feature, total, bias, feature, n, feature < n, PTX)


def run(launch: Launch, task: Task, operands: Buffers, tile: tuning.MatmulTile) -> None:
    assert task.activation is not None
    encoding, (n, k), m = task.layout.encoding, task.layout.shape, task.activation.matrix[0]
    bias, out = operands.get("bias"), operands["out"]
    tile_count = ceil_div(m, tile.tokens) * ceil_div(n, tile.features)
    launch(
        matmul_blocks,
        tile_count * SLICES.value if tile.split else tile_count,
        static.planes_of(task.activation.encoding, operands, "x."),
        static.tiles_of(operands),
        *((None, operands["partials"]) if tile.split else (bias, out)),
        *(m, n, k),
        FORMAT=static.format_of(encoding),
        PRODUCT=static.product_of(encoding),
        TOKENS=tile.tokens,
        FEATURES=tile.features,
        STEP=tile.step_elems,
        SPLIT=tile.split,
        CROSSING=buffers.blocks_cross_rows(task.layout),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    if tile.split:
        features = tuning.SUM_TILE_FEATURES
        programs = m * ceil_div(n, features)
        launch(add_slices, programs, operands["partials"], bias, out, m, n, FEATURES=features)
