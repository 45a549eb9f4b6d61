"""Turns the bytes of a K tile into int8 operands of a dot.

Triton would take a register of four bytes apart and treat each alone. The PTX here keeps them
together. It is bytewise, so it does not matter which four a register holds, and each function has
a plain twin for AMD and the interpreter.
"""

import triton
import triton.language as tl

SPLIT = tl.constexpr("""{
.reg .b32 shifted;
shr.u32 shifted, $2, 4;
and.b32 $0, $2, 0x0f0f0f0f;
and.b32 $1, shifted, 0x0f0f0f0f;
}""")

# Each byte borrows from its own top bit, set for the purpose, and never from its neighbour.
SUBTRACT = tl.constexpr("""{
.reg .b32 raised;
sub.u32 raised, 0x80808080, $2;
add.u32 raised, raised, $1;
xor.b32 $0, raised, 0x80808080;
}""")


@triton.constexpr_function
def _look_up_ptx(format: tl.constexpr) -> str:
    """prmt picks four of eight bytes by the nibbles of its selector. A table of 16 takes one prmt
    for each half, and a third that chooses between them by each code's top bit.
    """
    words = format.table_words.value
    low, high = f"{words[0].value}, {words[1].value}", f"{words[2].value}, {words[3].value}"
    return f"""{{
    .reg .b32 index, half, lower, upper, first, second;
    and.b32 index, $2, 0x77777777;
    shr.u32 half, $2, 1;
    lop3.b32 half, half, 0x44444444, 0x32103210, 0xea;
    prmt.b32 lower, {low}, index;
    prmt.b32 upper, {high}, index;
    prmt.b32 first, lower, upper, half;
    shr.u32 index, index, 16;
    shr.u32 half, half, 16;
    prmt.b32 lower, {low}, index;
    prmt.b32 upper, {high}, index;
    prmt.b32 second, lower, upper, half;
    prmt.b32 $0, first, second, 0x6420;
    prmt.b32 $1, first, second, 0x7531;
    }}"""


@triton.jit
def _look_up(code: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    code = code.to(tl.int32)
    lower = tl.where(code < 4, FORMAT.table_words[0], FORMAT.table_words[1])
    upper = tl.where(code < 12, FORMAT.table_words[2], FORMAT.table_words[3])
    return (tl.where(code < 8, lower, upper) >> (8 * (code & 3))).to(tl.int8)


@triton.jit
def split(packed: tl.tensor, FORMAT: tl.constexpr, PTX: tl.constexpr) -> tl.tuple:
    """The low and the high nibbles, through the table if there is one (matmul.table)."""
    HAS_TABLE: tl.constexpr = FORMAT.table_size > 0
    if PTX:
        CODE: tl.constexpr = _look_up_ptx(FORMAT) if HAS_TABLE else SPLIT
        return tl.inline_asm_elementwise(CODE, "=r,=r,r", [packed], (tl.int8, tl.int8), True, 4)
    elif HAS_TABLE:
        return _look_up(packed & 15, FORMAT), _look_up(packed >> 4, FORMAT)
    else:
        return (packed & 15).to(tl.int8), (packed >> 4).to(tl.int8)


@triton.jit
def subtract(code: tl.tensor, zero_point: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """For codes and zero points of 0 to 127."""
    if PTX:
        return tl.inline_asm_elementwise(SUBTRACT, "=r,r,r", [code, zero_point], tl.int8, True, 4)
    else:
        return code - zero_point
