"""quantize, where a block has several rows. A program takes one block."""

import triton
import triton.language as tl

from samebits import geometry
from samebits.backend import Buffers, Task
from samebits_triton import static, tuning
from samebits_triton.kernels import encoders, floats, scales
from samebits_triton.kernels.quantize_blocks import X_FILL
from samebits_triton.launch import Launch


@triton.jit(do_not_specialize=["sheet_lines"])
def quantize_bands(
    x_ptr: tl.tensor,
    planes: static.Fields,
    sheet_lines: tl.tensor,
    line_elems: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    FORMAT: tl.constexpr,
    ROWS: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    """ROWS is the rows of a block, or fewer if no sheet has so many."""
    tl.static_assert(FORMAT.encoder.family == "minifloat" and len(FORMAT.code.pieces) == 0)
    line_blocks = tl.cdiv(line_elems, FORMAT.block_elems)
    sheet_bands, band = tl.cdiv(sheet_lines, ROWS), tl.program_id(0) // line_blocks
    row = (band % sheet_bands).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    line = (band // sheet_bands).to(tl.int64) * sheet_lines + row
    first = (tl.program_id(0) % line_blocks).to(tl.int64) * FORMAT.block_elems
    column = first + tl.arange(0, FORMAT.block_elems)[None, :]
    in_x = (row < sheet_lines) & (column < line_elems)
    x = tl.load(x_ptr + line * row_stride + column * column_stride, in_x, X_FILL)

    amax = floats.largest_magnitude(floats.largest_magnitude(floats.widen(x), 1)[None, :], 1)
    finite = floats.is_finite(amax)
    scale = floats.nan_unless(finite, encoders.minifloat_scale(amax, FORMAT))
    tl.store(planes.scale + tl.program_id(0) + tl.arange(0, 1), scales.narrow(scale, FORMAT, PTX))
    ordinary = finite & (amax >= encoders.BLOCK_FLOOR)
    code = tl.where(ordinary[:, None], encoders.minifloat(x, scale[:, None], FORMAT), 0)
    tl.store(planes.code + line * line_elems + column, code.to(tl.uint8), in_x)


def run(launch: Launch, task: Task, operands: Buffers) -> None:
    layout, x = task.layout, operands["x"]
    lines, rows = geometry.lines_of(layout, x), layout.encoding.format.blocks.rows
    if launch.interpreted:  # It pays for masked rows too.
        rows = min(rows, triton.next_power_of_2(layout.sheet_lines))
    launch(
        quantize_bands,
        layout.bands * layout.line_blocks,
        x,
        static.planes_of(layout.encoding, operands),
        *(layout.sheet_lines, lines.elems, lines.row_stride, lines.column_stride),
        FORMAT=static.format_of(layout.encoding),
        ROWS=rows,
        num_warps=tuning.BAND_WARPS,
    )
