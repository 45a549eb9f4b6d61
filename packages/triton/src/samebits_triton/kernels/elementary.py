"""The spec's exponential and logarithm (arithmetic.exp2, arithmetic.log), and its floored()."""

import triton
import triton.language as tl

from samebits import spec
from samebits.arrays import dtypes
from samebits_triton.kernels import floats

_ARITHMETIC = spec.load().arithmetic
LOG2_E, LN_2 = tl.constexpr(_ARITHMETIC.log2_e), tl.constexpr(_ARITHMETIC.ln_2)
ROOT_HALF_BITS = tl.constexpr(dtypes.f32_bits(_ARITHMETIC.root_half))
EXP2_POLYNOMIAL = tl.constexpr(tuple(_ARITHMETIC.exp2_polynomial))
LOG_POLYNOMIAL = tl.constexpr(tuple(_ARITHMETIC.log_polynomial))
INFINITY = tl.constexpr(float("inf"))


@triton.jit
def floored(value: tl.tensor, FLOOR: tl.constexpr) -> tl.tensor:
    """+0 for a smaller magnitude. A NaN stays."""
    return tl.where(tl.abs(value) < FLOOR, 0.0, value)


@triton.jit
def _horner(x: tl.tensor, COEFFICIENTS: tl.constexpr) -> tl.tensor:
    total = x * COEFFICIENTS[0] + COEFFICIENTS[1]
    for i in tl.static_range(2, len(COEFFICIENTS.value)):
        total = total * x + COEFFICIENTS[i]
    return total


@triton.jit
def exp2(
    z: tl.tensor, POLYNOMIAL: tl.constexpr = EXP2_POLYNOMIAL, PTX: tl.constexpr = 0
) -> tl.tensor:
    """The low bits of `rounded` are n, and shifting them to the exponent drops all others.

    With PTX, the conversion unit finds n too, which shortens the chain of dependent steps.
    """
    rounded = z + floats.ROUNDER
    if PTX:
        n = tl.inline_asm_elementwise("cvt.rni.f32.f32 $0, $1;", "=f,f", [z], tl.float32, True, 1)
    else:
        n = rounded - floats.ROUNDER
    fraction = _horner(z - n, POLYNOMIAL)
    return floats.from_bits(floats.bits_of(fraction) + (floats.bits_of(rounded) << 23))


@triton.jit
def integer_exp2(z: tl.tensor, UNIT: tl.constexpr, PTX: tl.constexpr = 0) -> tl.tensor:
    """rne(exp2(z) * UNIT) as an int64, for z <= 0 and a power of two up to 2^40.

    Most GPUs are slow to convert a float to 64 bits, and so round it in two halves.
    """
    if PTX == 90:
        CODE: tl.constexpr = "cvt.rni.s64.f32 $0, $1;"
        return tl.inline_asm_elementwise(CODE, "=l,f", [exp2(z) * UNIT], tl.int64, True, 1)
    else:
        scaled = exp2(z) * (UNIT / 2**20)
        rounded = scaled + floats.ROUNDER
        low = floats.nearest_integer((scaled - (rounded - floats.ROUNDER)) * 2.0**20)
        return (floats.bits_of(rounded) - floats.ROUNDER_BITS).to(tl.int64) * 2**20 + low


@triton.jit
def log(s: tl.tensor) -> tl.tensor:
    e = (floats.bits_of(s) - ROOT_HALF_BITS) >> 23
    m = floats.from_bits(floats.bits_of(s) - (e << 23))
    t = floats.divide(m - 1.0, m + 1.0)
    return e.to(tl.float32) * LN_2 + t * _horner(t * t, LOG_POLYNOMIAL)
