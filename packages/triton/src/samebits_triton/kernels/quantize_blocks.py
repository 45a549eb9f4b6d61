"""quantize, for the formats whose block is a fixed number of consecutive elements.

A program takes ROWS lines by ELEMS elements, as a matrix of blocks. For a transposed x the tile is
tall, and Triton turns it in shared memory, so that loads and stores are both coalesced.
"""

import triton
import triton.language as tl

from samebits import geometry, spec
from samebits.backend import Buffers, Task
from samebits_triton import static, tables, tuning
from samebits_triton.kernels import encoders, fields, floats, scales, tiles
from samebits_triton.launch import Launch

X_FILL = tl.constexpr(spec.load().fill("quantize", "x"))


@triton.jit(do_not_specialize=["lines", "line_tiles", "line_blocks"])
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
    RAGGED: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    """With `wrap_columns`, the one line runs through the rows of a matrix of that many columns."""
    BLOCK: tl.constexpr = FORMAT.block_elems
    FAMILY: tl.constexpr = FORMAT.encoder.family
    line, first, count = tiles.stream_runs(
        tl.program_id(0), lines, line_elems, line_tiles, ROWS, ELEMS, BLOCK
    )
    step = tl.arange(0, BLOCK)[None, :]
    in_x = fields.exists(count, BLOCK, 1, RAGGED)
    row, column = line[:, None], first[:, None] + step
    if wrap_columns is not None:
        row, column = column // wrap_columns, column % wrap_columns
    x = tl.load(x_ptr + row * row_stride + column * column_stride, in_x, X_FILL)

    amax = floats.largest_magnitude(floats.widen(x), 1)
    is_zero = amax < encoders.BLOCK_FLOOR
    if FAMILY == "codebook" or FAMILY == "nearest":
        scale = tl.where(is_zero, 0.0, amax)
    elif FAMILY == "minifloat":
        scale = encoders.minifloat_scale(amax, FORMAT)
    elif FAMILY == "symmetric":
        scale = encoders.symmetric_scale(amax, FORMAT)
    else:
        scale, low = encoders.range_scale(x, FORMAT)
        scale = tl.where(is_zero, 0.0, scale)
    rounded_scale = scales.widen(scales.narrow(scale, FORMAT, PTX), FORMAT)
    finite = floats.is_finite(amax) & floats.is_finite(rounded_scale)

    block, in_planes = line * line_blocks + first // BLOCK, count > 0
    special_code = tl.where(finite, FORMAT.zero_code, 0)
    if FAMILY == "codebook":
        code = encoders.codebook(x, amax, FORMAT)
    elif FAMILY == "nearest":
        code = encoders.nearest(x, amax, ranks, FORMAT)
    elif FAMILY == "minifloat":
        code = encoders.minifloat(x, scale[:, None], FORMAT)
    elif FAMILY == "symmetric":
        code = encoders.symmetric(x, amax, FORMAT)
    else:
        code, zero_point = encoders.range_codes(x, low, rounded_scale, FORMAT)
        is_zero = rounded_scale == 0.0
        special_code = tl.where(finite, FORMAT.encoder.zero_block_code, 0)
        zero_point = tl.where(finite & ~is_zero, zero_point, special_code).to(tl.uint8)
        fields.store(planes.zero_point, block, zero_point, in_planes, FORMAT.zero_point)
    code = tl.where((finite & ~is_zero)[:, None], code, special_code[:, None])
    if RAGGED:
        code = tl.where(in_x, code, FORMAT.zero_code)

    scale = floats.nan_unless(finite, scale)
    fields.store(planes.scale, block, scales.narrow(scale, FORMAT, PTX), in_planes, FORMAT.scale)
    if FORMAT.sum is not None:
        block_sum = floats.narrow(scale * tl.sum(code, 1).to(tl.float32), FORMAT.sum.dtype, PTX)
        fields.store(planes.sum, block, block_sum, in_planes, FORMAT.sum)
    SHORT_TAIL: tl.constexpr = RAGGED and not FORMAT.padded
    fields.store_blocks(
        planes.code, line * line_codes + first, code, count, SHORT_TAIL, FORMAT.code
    )


def run(launch: Launch, task: Task, operands: Buffers) -> None:
    layout, x = task.layout, operands["x"]
    block, lines = layout.block_elems, geometry.lines_of(layout, x)
    tile = tuning.stream_tile(
        lines.number, lines.elems, block, lines.transposed, launch.interpreted
    )
    launch(
        quantize_blocks,
        tile.programs,
        x,
        static.planes_of(layout.encoding, operands),
        tables.ranks(layout.encoding, task.place.device),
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
        RAGGED=lines.elems % block > 0,
        num_warps=tuning.STREAM_WARPS,
    )
