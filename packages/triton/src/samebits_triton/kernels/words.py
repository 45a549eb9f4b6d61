"""Four bytes at a time, in an int32."""

import triton
import triton.language as tl

SIGNS = tl.constexpr(0x80808080 - 2**32)


@triton.jit
def prmt(low: tl.tensor, high: tl.tensor, selector: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """Four of eight bytes, by the selector's low four nibbles, each of which is below 8."""
    if PTX:
        CODE: tl.constexpr = "prmt.b32 $0, $1, $2, $3;"
        operands = [low, high, tl.cast(selector, tl.int32)]
        return tl.inline_asm_elementwise(CODE, "=r,r,r,r", operands, tl.int32, True, 1)
    else:
        both = high.to(tl.int64) << 32 | low.to(tl.uint32).to(tl.int64)
        byte = tl.arange(0, 4)
        picks = tl.expand_dims(tl.cast(selector, tl.int32), -1) >> 4 * byte & 7
        return tl.sum((tl.expand_dims(both, -1) >> 8 * picks & 255).to(tl.int32) << 8 * byte, -1)


@triton.jit
def bytes_of(words: tl.tensor) -> tl.tensor:
    """Adds two dimensions of 2, for the bytes of each word from the lowest on."""
    even = tl.join(words.to(tl.int8), (words >> 16).to(tl.int8))
    return tl.join(even, tl.join((words >> 8).to(tl.int8), (words >> 24).to(tl.int8)))


@triton.jit
def operand(codes: tl.tensor, ROWS: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    """Bytes that came from words, as a matrix for a dot."""
    codes = tl.reshape(codes, (ROWS, codes.numel // ROWS))
    if PTX:
        # If Triton saw a join behind an operand of mma.sync, it would want another order.
        codes = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [codes], tl.int8, False, 4)
    return codes


@triton.jit
def dp4a(a: tl.tensor, b: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """The sum of the four products of signed bytes."""
    if PTX:
        CODE: tl.constexpr = "dp4a.s32.s32 $0, $1, $2, 0;"
        return tl.inline_asm_elementwise(CODE, "=r,r,r", [a, b], tl.int32, True, 1)
    else:
        return tl.sum(tl.sum(bytes_of(a).to(tl.int32) * bytes_of(b).to(tl.int32), -1), -1)
