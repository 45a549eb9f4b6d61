"""quantize, where a block has several rows. A program takes one block."""

import triton
import triton.language as tl

from samebits.backend import Request
from samebits.formats import geometry
from samebits_triton import static, tuning
from samebits_triton.kernels import encoders, floats, scales
from samebits_triton.kernels.quantize_blocks import X_FILL
from samebits_triton.launch import Launch

_FIRST_WITH_E4M3 = tl.constexpr(89)
# More than the error of a reciprocal and of the product with this.
_MARGIN = tl.constexpr(2.0**-22)


def _four_codes_ptx(result: str, step: str, operand: str) -> str:
    steps = "".join(f"{step}.rn.f32 q{i}, ${i + 1}, {operand};\n" for i in range(4))
    return f"""{steps}
    cvt.rn.satfinite.e4m3x2.f32 first, q1, q0;
    cvt.rn.satfinite.e4m3x2.f32 second, q3, q2;
    mov.b32 {result}, {{first, second}};"""


# The operands are four each of x, a lower and an upper bound of 1/scale, and the scale. Rounding is
# monotonic, so where both bounds give the same codes, as they nearly always do, so would dividing.
_TO_E4M3 = tl.constexpr(f"""{{
    .reg .f32 q<4>;
    .reg .b16 first, second;
    .reg .b32 codes, others;
    .reg .pred agree;
    {_four_codes_ptx("codes", "mul", "$5")}
    {_four_codes_ptx("others", "mul", "$9")}
    setp.eq.b32 agree, codes, others;
    @agree bra DONE;
    {_four_codes_ptx("codes", "div", "$13")}
    DONE: mov.b32 $0, codes;
}}""")
_E4M3_OPERANDS = tl.constexpr("=r" + ",f" * 16)


@triton.jit
def _codes(x: tl.tensor, scale: tl.tensor, FORMAT: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    """quantize.minifloat, which for E4M3 is the rule of NVIDIA's own conversion."""
    IS_E4M3: tl.constexpr = FORMAT.sign_code == 128 and FORMAT.mantissa_bits == 3
    if PTX >= _FIRST_WITH_E4M3 and IS_E4M3 and FORMAT.has_nan_levels:
        reciprocal = floats.divide(1.0, scale)
        lower, upper = reciprocal * (1 - _MARGIN), reciprocal * (1 + _MARGIN)
        return tl.inline_asm_elementwise(
            _TO_E4M3, _E4M3_OPERANDS, [floats.upcast(x), lower, upper, scale], tl.uint8, True, 4
        )
    else:
        return encoders.minifloat(x, scale, FORMAT).to(tl.uint8)


@triton.jit(do_not_specialize=["matrix_rows"])
def quantize_2d(
    x_ptr: tl.tensor,
    planes: static.Fields,
    matrix_rows: tl.tensor,
    line_elems: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    FORMAT: tl.constexpr,
    ROWS: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    """ROWS is the rows of a block, or fewer if no matrix has so many."""
    tl.static_assert(FORMAT.family == "minifloat" and len(FORMAT.code.pieces) == 0)
    line_blocks = tl.cdiv(line_elems, FORMAT.block_elems)
    matrix_scale_rows, scale_row = tl.cdiv(matrix_rows, ROWS), tl.program_id(0) // line_blocks
    row = (scale_row % matrix_scale_rows).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    line = (scale_row // matrix_scale_rows).to(tl.int64) * matrix_rows + row
    first = (tl.program_id(0) % line_blocks).to(tl.int64) * FORMAT.block_elems
    column = first + tl.arange(0, FORMAT.block_elems)[None, :]
    in_x = (row < matrix_rows) & (column < line_elems)
    x = tl.load(x_ptr + line * row_stride + column * column_stride, in_x, X_FILL)

    amax = floats.largest_magnitude(floats.largest_magnitude(floats.upcast(x), 1)[None, :], 1)
    finite = floats.is_finite(amax)
    scale = floats.nan_unless(finite, encoders.minifloat_scale(amax, FORMAT))
    tl.store(planes.scale + tl.program_id(0) + tl.arange(0, 1), scales.downcast(scale, FORMAT, PTX))
    target = planes.code + line * line_elems + column
    if tl.max((finite & (amax >= encoders.BLOCK_FLOOR)).to(tl.int32), 0) != 0:
        tl.store(target, _codes(x, scale[:, None], FORMAT, PTX), in_x)
    else:
        tl.store(target, 0, in_x)


def plan(request: Request, launch: Launch) -> None:
    buffers = request.buffers
    layout, x = request.layout, buffers["x"]
    lines, rows = geometry.lines_of(layout, x), layout.encoding.format.blocks.rows
    if launch.interpreted:  # It pays for masked rows too.
        rows = min(rows, triton.next_power_of_2(layout.matrix_rows))
    launch(
        quantize_2d,
        layout.scale_rows * layout.line_blocks,
        x,
        static.planes_of(layout.encoding, buffers),
        *(layout.matrix_rows, lines.elems, lines.row_stride, lines.column_stride),
        FORMAT=static.format_of(layout.encoding),
        ROWS=rows,
        num_warps=tuning.BLOCK_2D_WARPS,
    )
