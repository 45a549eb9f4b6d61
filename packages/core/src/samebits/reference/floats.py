"""How floats enter and leave the arithmetic (spec/arithmetic.yaml)."""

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
    """Of a power of two, zero or NaN."""
    return (scale.view(np.uint32) >> np.uint32(23)).astype(np.uint8)


def read_factor(factor: HostArray) -> HostArray:
    """matmul.floor."""
    tiny = np.abs(factor) < np.float32(spec.load().matmul.factor_floor)
    return np.where(np.isfinite(factor), np.where(tiny, ZERO, factor), NAN)
