"""How floats enter and leave a kernel (spec/arithmetic.yaml).

Subnormals, NaN and signs are handled on the bits, so no mode of a device can change the outcome.
"""

import triton
import triton.language as tl

from samebits import spec

_ARITHMETIC = spec.load().arithmetic
NAN_F32 = tl.constexpr(_ARITHMETIC.nan("float32"))
NAN_F16 = tl.constexpr(_ARITHMETIC.nan("float16"))
NAN_BF16 = tl.constexpr(_ARITHMETIC.nan("bfloat16"))
FACTOR_FLOOR = tl.constexpr(spec.load().matmul.factor_floor)

MAGNITUDE = tl.constexpr(0x7FFFFFFF)
EXPONENT = tl.constexpr(0x7F800000)
SMALLEST_NORMAL = tl.constexpr(2.0**-126)
# In [2^23, 2^24) an f32 has no fraction, so adding 1.5 * 2^23 rounds to the nearest even integer.
ROUNDER = tl.constexpr(12582912.0)
ROUNDER_BITS = tl.constexpr(0x4B400000)


def _downcast_pair_ptx(name: str, nan: int) -> str:
    """cvt makes every NaN the largest int16, and no number lies above the spec's NaN."""
    return f"""{{
    .reg .b32 pair, nans;
    mov.b32 nans, {nan << 16 | nan};
    cvt.rn.{name}x2.f32 pair, $2, $1;
    min.s16x2 $0, pair, nans;
    }}"""


_FIRST_WITH_PAIRED_MINIMUM = tl.constexpr(90)
_DOWNCAST_F16 = tl.constexpr(_downcast_pair_ptx("f16", NAN_F16.value))
_DOWNCAST_BF16 = tl.constexpr(_downcast_pair_ptx("bf16", NAN_BF16.value))


# The steps of NVIDIA's own div.rn, without its test of the exponents and its slow path.
_QUOTIENT = tl.constexpr("""{ // exact
.reg .f32 minus, inverse, error, guess;
neg.f32 minus, $2;
rcp.approx.ftz.f32 inverse, $2;
fma.rn.f32 error, minus, inverse, 0f3F800000;
fma.rn.f32 inverse, inverse, error, inverse;
mul.rn.f32 guess, $1, inverse;
fma.rn.f32 error, minus, guess, $1;
fma.rn.f32 $0, inverse, error, guess;
}""")
_ADD_EXACT_PRODUCT = tl.constexpr("{ // exact\nfma.rn.f32 $0, $1, $2, $3;\n}")


@triton.jit
def bits_of(value: tl.tensor) -> tl.tensor:
    return value.to(tl.int32, bitcast=True)


@triton.jit
def from_bits(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def upcast(value: tl.tensor) -> tl.tensor:
    """Any float to f32, exactly. The interpreter's own cast gets bf16 subnormals wrong."""
    if value.dtype == tl.bfloat16:
        return from_bits(value.to(tl.int16, bitcast=True).to(tl.int32) << 16)
    else:
        return value.to(tl.float32)


@triton.jit
def _drop_bits(bits: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Adding just under half, plus the last kept bit, rounds to nearest even."""
    return (bits + ((1 << (COUNT - 1)) - 1) + ((bits >> COUNT) & 1)) >> COUNT


@triton.jit
def _f16_bits(value: tl.tensor) -> tl.tensor:
    """On AMD, a cast would merge with the product before it into an FMA, and turn -0 into +0."""
    magnitude = bits_of(value) & MAGNITUDE
    normal = tl.minimum(_drop_bits(magnitude - ((127 - 15) << 23), 13), 0x7C00)
    # Beside 0.5, an f32 has the spacing of f16's subnormals.
    subnormal = bits_of(from_bits(magnitude) + 0.5) - (126 << 23)
    return tl.where(magnitude < ((127 - 14) << 23), subnormal, normal) | (
        bits_of(value) >> 16 & 0x8000
    )


@triton.jit
def downcast(value: tl.tensor, DTYPE: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    """arithmetic.output and arithmetic.nan, for a value that is not subnormal."""
    if PTX >= _FIRST_WITH_PAIRED_MINIMUM and not DTYPE.is_fp32():
        CODE: tl.constexpr = _DOWNCAST_F16 if DTYPE.is_fp16() else _DOWNCAST_BF16
        bits = tl.inline_asm_elementwise(CODE, "=r,r,r", [bits_of(value)], tl.int16, True, 2)
        return bits.to(DTYPE, bitcast=True)
    else:
        return downcast_with_nan(value, value != value, DTYPE, PTX)


@triton.jit
def downcast_with_nan(
    value: tl.tensor, is_nan: tl.tensor, DTYPE: tl.constexpr, PTX: tl.constexpr
) -> tl.tensor:
    """`downcast`, with NaN where the caller says."""
    if DTYPE.is_fp32():
        bits = tl.where(is_nan, NAN_F32, bits_of(value))
    else:
        if PTX:
            rounded = value.to(DTYPE).to(tl.int16, bitcast=True)
        elif DTYPE.is_fp16():
            rounded = _f16_bits(value)
        else:
            # The interpreter's own cast truncates.
            rounded = _drop_bits(bits_of(value), 16)
        bits = tl.where(is_nan, NAN_F16 if DTYPE.is_fp16() else NAN_BF16, rounded).to(tl.int16)
    return bits.to(DTYPE, bitcast=True)


@triton.jit
def e4m3_over_256(code: tl.tensor) -> tl.tensor:
    """Decodes an int32's low byte by moving its bits into an f16. NaN's codes give numbers."""
    bits = (code & 0x80) << 8 | (code & 0x7F) << 7
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def to_e4m3(value: tl.tensor) -> tl.tensor:
    """The E4M3 code of 0, or of a value within the range of its positive normal levels."""
    return tl.maximum(_drop_bits(bits_of(value), 20) - ((127 - 7) << 3), 0).to(tl.uint8)


@triton.jit
def round_to(value: tl.tensor, DTYPE: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    return upcast(downcast(value, DTYPE, PTX))


@triton.jit
def is_finite(value: tl.tensor) -> tl.tensor:
    return (bits_of(value) & EXPONENT) != EXPONENT


@triton.jit
def is_below_zero(value: tl.tensor) -> tl.tensor:
    """1 or 0. Subtracting one from the exponent of -0 or a subnormal borrows its sign away."""
    bits = value.to(tl.uint32, bitcast=True)
    return ((bits & (bits - (1 << 23))) >> 31).to(tl.int32)


@triton.jit
def nan_unless(condition: tl.tensor, value: tl.tensor) -> tl.tensor:
    return from_bits(tl.where(condition, bits_of(value), NAN_F32))


@triton.jit
def zero_below(value: tl.tensor, FLOOR: tl.constexpr) -> tl.tensor:
    """Turns a magnitude below FLOOR into a zero of the same sign."""
    bits = bits_of(value)
    return from_bits(tl.where(tl.abs(value) < FLOOR, bits ^ (bits & MAGNITUDE), bits))


@triton.jit
def flush(value: tl.tensor) -> tl.tensor:
    """arithmetic.subnormals."""
    return zero_below(value, SMALLEST_NORMAL)


@triton.jit
def nan_unless_finite(value: tl.tensor) -> tl.tensor:
    """Two additions are cheaper than a test of the exponent. They also turn -0 into +0."""
    return value + (value - value)


@triton.jit
def read_factor(factor: tl.tensor) -> tl.tensor:
    """matmul.floor."""
    return nan_unless_finite(tl.where(tl.abs(factor) < FACTOR_FLOOR, 0.0, factor))


@triton.jit
def largest_magnitude(values: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """Magnitudes order like their bits, with NaN on top, where a float maximum would drop it."""
    return from_bits(tl.max(bits_of(values) & MAGNITUDE, AXIS))


@triton.jit
def extremes(values: tl.tensor) -> tl.tuple:
    """Each row's min(0, values), max(0, values) and `largest_magnitude`.

    As signed integers, the bits of the largest positive value are on top, and as unsigned ones
    those of the lowest negative value.
    """
    high = tl.maximum(tl.max(bits_of(values), 1), 0)
    low = tl.max(values.to(tl.uint32, bitcast=True), 1).to(tl.int32, bitcast=True)
    low = tl.minimum(low, 0)
    return from_bits(low), from_bits(high), from_bits(tl.maximum(high, low & MAGNITUDE))


@triton.jit
def nearest_integer(value: tl.tensor) -> tl.tensor:
    """rne(), as an int32, for magnitudes below 2^22."""
    return bits_of(value + ROUNDER) - ROUNDER_BITS


@triton.jit
def divide(numerator: tl.tensor, denominator: tl.tensor) -> tl.tensor:
    """Correctly rounded, which `/` is not on a GPU. Either side may be a constant."""
    numerator, denominator = tl.broadcast(
        tl.cast(numerator, tl.float32), tl.cast(denominator, tl.float32)
    )
    return tl.div_rn(numerator, denominator)


@triton.jit
def divide_moderate(numerator: tl.tensor, denominator: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """`divide` with no branch, where the denominator is within 2^-70 to 2^70.

    A quotient below 2^-60 may be inexact, and an infinite one may be NaN.
    """
    if PTX:
        operands = [tl.cast(numerator, tl.float32), tl.cast(denominator, tl.float32)]
        return tl.inline_asm_elementwise(_QUOTIENT, "=f,f,f", operands, tl.float32, True, 1)
    else:
        return divide(numerator, denominator)


@triton.jit
def add_exact_product(
    addend: tl.tensor, a: tl.tensor, b: tl.tensor, PTX: tl.constexpr
) -> tl.tensor:
    """addend + a * b. The product must need no rounding, so that fusing changes no bit."""
    if PTX:
        operands = [a, b, tl.cast(addend, tl.float32)]
        return tl.inline_asm_elementwise(
            _ADD_EXACT_PRODUCT, "=f,f,f,f", operands, tl.float32, True, 1
        )
    else:
        return addend + a * b
