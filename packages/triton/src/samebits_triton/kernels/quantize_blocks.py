"""quantize, for the formats whose block is a fixed number of consecutive elements.

A program takes ROWS lines by ELEMS elements, as a matrix of blocks. For a transposed x the tile is
tall, and a thread takes a line, so that neighbouring threads load neighbouring elements.
"""

import triton
import triton.language as tl

from samebits import spec
from samebits.backend import Request
from samebits.formats import geometry
from samebits_triton import static, tables, tuning
from samebits_triton.kernels import encoders, fields, floats, overlap, scales, searches, tiles
from samebits_triton.launch import Launch

X_FILL = tl.constexpr(spec.load().fill("quantize", "x"))


@triton.jit
def load_blocks(
    x_ptr: tl.tensor,
    line: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    strides: tl.tuple,
    wrap_columns: tl.tensor,
    BLOCK: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tl.tensor:
    """A row per block, loaded in four parts so that each thread holds a run of every part.

    Every thread of a block repeats the work on its scale, so they should be few.
    """
    row, column = line[:, None], first[:, None]
    start = x_ptr + row * strides[0] + column * strides[1]
    parts: tl.tuple = ()
    for part in tl.static_range(4):
        step = tl.arange(part * BLOCK // 4, (part + 1) * BLOCK // 4)
        if wrap_columns is None:
            pointer = start + step.to(tl.int64) * strides[1]
        else:
            flat = column + step
            pointer = x_ptr + flat // wrap_columns * strides[0] + flat % wrap_columns * strides[1]
        parts += (tl.load(pointer, count[:, None] > (step if RAGGED else 0), X_FILL),)
    # Back in element order. This only renames registers.
    x = tl.join(tl.join(parts[0], parts[1]), tl.join(parts[2], parts[3]))
    return tl.reshape(tl.permute(x, (0, 3, 2, 1)), (line.shape[0], BLOCK))


# Told that the columns of a transposed x are aligned, Triton would give each thread 8 blocks.
@triton.jit(
    do_not_specialize=["lines", "line_tiles", "line_blocks"],
    do_not_specialize_on_alignment=["column_stride"],
)
def quantize_blocks(
    x_ptr: tl.tensor,
    planes: static.Fields,
    ranks: tl.tensor,
    lines: tl.tensor,
    line_elems: tl.tensor,
    line_tiles: tl.tensor,
    line_blocks: tl.tensor,
    line_codes: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    wrap_columns: tl.tensor,
    FORMAT: tl.constexpr,
    ROWS: tl.constexpr,
    ELEMS: tl.constexpr,
    WHOLE: tl.constexpr,
    RAGGED: tl.constexpr,
    PTX: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """With `wrap_columns`, the one line runs through the rows of a matrix of that many columns."""
    BLOCK: tl.constexpr = FORMAT.block_elems
    FAMILY: tl.constexpr = FORMAT.family
    line, first, count = tiles.stream_runs(
        tl.program_id(0), lines, line_elems, line_tiles, ROWS, ELEMS, BLOCK, WHOLE
    )
    overlap.wait_for_earlier(OVERLAP)
    strides = (row_stride, column_stride)
    x = load_blocks(x_ptr, line, first, count, strides, wrap_columns, BLOCK, RAGGED)

    if FAMILY == "range":
        low, high, amax = floats.extremes(floats.upcast(x))
        if FORMAT.symmetric_range:
            low, high = -amax, amax
    else:
        amax = floats.largest_magnitude(floats.upcast(x), 1)
    is_zero = amax < encoders.BLOCK_FLOOR
    if FAMILY == "codebook" or FAMILY == "nearest":
        scale = tl.where(is_zero, 0.0, amax)
    elif FAMILY == "minifloat":
        scale = encoders.minifloat_scale(amax, FORMAT)
    elif FAMILY == "scaled_minifloat":
        # All rows have one scale. Unless it is above 0, every block is a zero block.
        outer = tl.load(planes.row_scale)
        amax = tl.where(outer > 0.0, amax, 0.0)
        is_zero = tl.broadcast_to(~(outer > 0.0), amax.shape)
        scale = tl.where(is_zero, 0.0, encoders.scale_under(outer, amax, FORMAT))
    elif FAMILY == "symmetric":
        scale = encoders.symmetric_scale(amax, FORMAT)
    elif FAMILY == "peak":
        peak = tl.where(is_zero, 0.0, searches.peak_of(floats.upcast(x)))
        scale = floats.divide(peak, -FORMAT.offset)
    elif FAMILY == "min_max":
        x = floats.flush(floats.upcast(x))
        low = encoders.lowest_of(x)
        x -= low[:, None]
        extent = tl.max(x, 1)
        is_zero |= extent < encoders.BLOCK_FLOOR
        scale = tl.where(is_zero, 0.0, floats.divide(extent, FORMAT.largest_code))
    else:
        scale = tl.where(is_zero, 0.0, floats.divide(high - low, FORMAT.largest_code))
    rounded_scale = scales.upcast(scales.downcast(scale, FORMAT, PTX), FORMAT)
    finite = floats.is_finite(amax) & floats.is_finite(rounded_scale)
    if FORMAT.minimum is not None:
        finite &= floats.is_finite(floats.round_to(low, FORMAT.minimum.dtype, PTX))

    block, in_planes = line * line_blocks + first // BLOCK, count > 0
    if FAMILY == "codebook":
        code = encoders.codebook(x, amax, FORMAT, PTX)
    elif FAMILY == "nearest":
        code = encoders.nearest(x, amax, ranks, FORMAT, PTX)
    elif FAMILY == "minifloat":
        code = encoders.minifloat(x, scale[:, None], FORMAT)
    elif FAMILY == "scaled_minifloat":
        code = encoders.scaled_minifloat(x, outer, rounded_scale, FORMAT)
    elif FAMILY == "symmetric":
        code = encoders.symmetric(x, amax, FORMAT)
    elif FAMILY == "peak" or FAMILY == "min_max":
        code = encoders.truncated(x, scale, FORMAT)
    else:
        code, zero_point = encoders.range_codes(x, low, rounded_scale, finite, FORMAT)
        fields.store(
            planes.zero_point, block, zero_point.to(tl.uint8), in_planes, FORMAT.zero_point
        )
    if FAMILY != "range":
        special_code = tl.where(finite, FORMAT.zero_code, 0)
        code = tl.where((finite & ~is_zero)[:, None], code, special_code[:, None])
    if RAGGED:
        code = tl.where(fields.exists(count, BLOCK, 1, RAGGED), code, FORMAT.zero_code)

    scale = floats.nan_unless(finite, scale)
    fields.store(planes.scale, block, scales.downcast(scale, FORMAT, PTX), in_planes, FORMAT.scale)
    if FORMAT.minimum is not None:
        minimum = floats.downcast_with_nan(low, ~finite, FORMAT.minimum.dtype, PTX)
        fields.store(planes.minimum, block, minimum, in_planes, FORMAT.minimum)
    if FORMAT.sum is not None:
        block_sum = floats.downcast(scale * tl.sum(code, 1).to(tl.float32), FORMAT.sum.dtype, PTX)
        fields.store(planes.sum, block, block_sum, in_planes, FORMAT.sum)
    SHORT_TAIL: tl.constexpr = RAGGED and not FORMAT.padded
    fields.store_blocks(
        planes.code, line * line_codes + first, code, count, SHORT_TAIL, FORMAT.code
    )


def plan(request: Request, launch: Launch) -> None:
    buffers = request.buffers
    layout, x = request.layout, buffers["x"]
    block, lines = layout.block_elems, geometry.lines_of(layout, x)
    tile = tuning.stream_tile(
        lines.number, lines.elems, block, lines.transposed, launch.interpreted
    )
    launch(
        quantize_blocks,
        tile.programs,
        x,
        static.planes_of(layout.encoding, buffers),
        tables.ranks(layout.encoding, request.place.device),
        lines.number,
        lines.elems,
        tile.line_tiles,
        layout.lines * layout.line_blocks // lines.number,
        layout.lines * layout.line_values("code") // lines.number,
        lines.row_stride,
        lines.column_stride,
        lines.wrap,
        FORMAT=static.format_of(layout.encoding),
        ROWS=tile.rows,
        ELEMS=tile.elems,
        WHOLE=tile.whole,
        RAGGED=lines.elems % block > 0,
        num_warps=tuning.STREAM_WARPS,
    )
