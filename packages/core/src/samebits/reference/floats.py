"""How floats enter and leave the arithmetic (spec/arithmetic.yaml)."""

from collections.abc import Sequence

import numpy as np

from samebits import spec
from samebits.arrays import HostArray, dtypes

ZERO, ONE, NAN = np.float32(0), np.float32(1), np.float32("nan")

_EXPONENT, _SIGN = np.uint32(0x7F800000), np.uint32(0x80000000)


def flush(values: HostArray) -> HostArray:
    """arithmetic.subnormals. Works on the bits, which no mode of the CPU can reinterpret."""
    bits = values.view(np.uint32)
    return np.where(bits & _EXPONENT, bits, bits & _SIGN).view(np.float32)


def read(values: HostArray) -> HostArray:
    return flush(values.astype(np.float32, order="C", copy=False))


def write(values: HostArray, dtype: str) -> HostArray:
    """arithmetic.output and arithmetic.nan."""
    rounded = flush(values).astype(dtypes.numpy_dtype(dtype), copy=False)
    rounded.view(f"u{rounded.itemsize}")[np.isnan(values)] = spec.load().arithmetic.nan(dtype)
    return rounded


def round_to(values: HostArray, dtype: str) -> HostArray:
    return read(write(values, dtype))


def read_scale(stored: HostArray, floor: float) -> HostArray:
    """arithmetic.scale_floor and arithmetic.non_finite."""
    scale = read(stored)
    tiny = np.abs(scale) < np.float32(floor)
    return np.where(np.isfinite(scale), np.where(tiny, np.copysign(ZERO, scale), scale), NAN)


def from_ue8m0(stored: HostArray) -> HostArray:
    """The byte is an f32's exponent. So 0 gives zero and 255 infinity, as `read_scale` needs."""
    return (stored.astype(np.uint32) << np.uint32(23)).view(np.float32)


def from_e4m3(codes: HostArray) -> HostArray:
    return codes.view(dtypes.numpy_dtype("float8_e4m3fn")).astype(np.float32)


def to_ue8m0(scale: HostArray) -> HostArray:
    """The exponent byte of a power of two, zero or NaN."""
    return (scale.view(np.uint32) >> np.uint32(23)).astype(np.uint8)


def floored(values: HostArray, floor: float) -> HostArray:
    """The spec's floored(): +0 for a magnitude below `floor`."""
    return np.where(np.abs(values) < np.float32(floor), ZERO, values)


def polynomial(coefficients: Sequence[float], x: HostArray) -> HostArray:
    """By Horner's rule, in the dtype of x."""
    total = np.full_like(x, coefficients[0])
    for each in coefficients[1:]:
        total = total * x + x.dtype.type(each)
    return total


def exp2(z: HostArray, coefficients: Sequence[float] | None = None) -> HostArray:
    """arithmetic.exp2."""
    n = np.rint(z)
    fraction = polynomial(coefficients or spec.load().arithmetic.exp2_polynomial, z - n)
    return np.ldexp(fraction, np.nan_to_num(n).astype(np.int32))


def log(s: HostArray) -> HostArray:
    """arithmetic.log."""
    arithmetic = spec.load().arithmetic
    e = (s.view(np.int32) - np.float32(arithmetic.root_half).view(np.int32)) >> 23
    m = np.ldexp(s, -e)
    t = (m - ONE) / (m + ONE)
    series = t * polynomial(arithmetic.log_polynomial, t * t)
    return e.astype(np.float32) * np.float32(arithmetic.ln_2) + series


def read_factor(factor: HostArray) -> HostArray:
    """matmul.floor."""
    tiny = np.abs(factor) < np.float32(spec.load().matmul.factor_floor)
    return np.where(np.isfinite(factor), np.where(tiny, ZERO, factor), NAN)
