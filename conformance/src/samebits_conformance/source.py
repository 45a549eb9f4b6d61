"""Inputs that depend on a name alone.

They come from SHAKE-256 through integer steps and exact conversions, so no version of NumPy, libm
or Python changes them.
"""

import hashlib
import math
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from samebits.arrays import HostArray, Shape, dtypes

_T = TypeVar("_T")


class Source:
    def __init__(self, name: str) -> None:
        self._name = name
        self._draws = 0

    def bits(self, shape: Shape, dtype: str) -> HostArray:
        """Every bit pattern equally likely."""
        self._draws += 1
        element = dtypes.numpy_dtype(dtype)
        stream = hashlib.shake_256(f"{self._name}#{self._draws}".encode())
        data = bytearray(stream.digest(math.prod(shape) * element.itemsize))
        return np.frombuffer(data, element).reshape(shape)

    def integers(self, shape: Shape, count: int) -> HostArray:
        """From 0 to `count` - 1."""
        return np.asarray(self.bits(shape, "uint32").astype(np.int64) % count)

    def below(self, count: int) -> int:
        return int(self.integers((), count))

    def choice(self, options: Sequence[_T]) -> _T:
        return options[self.below(len(options))]

    def permutation(self, count: int) -> HostArray:
        return np.argsort(self.bits((count,), "uint64"), kind="stable")

    def floats(self, shape: Shape, dtype: str = "float32") -> HostArray:
        """Bell-shaped values around zero, with full mantissas and rows of different sizes."""
        bell = self.integers((*shape, 4), 2**22).sum(axis=-1) - 2**23
        exponent = self.integers((*shape[:-1], 1)[: len(shape)], 5).astype(np.int32) - 24
        return cast(np.ldexp(bell.astype(np.float32), exponent), dtype)

    def scales(self, shape: Shape, dtype: str) -> HostArray:
        """Positive, from 2^-7 to 2."""
        mantissa = (self.integers(shape, 2**23) + 2**23).astype(np.float32)
        return cast(np.ldexp(mantissa, self.integers(shape, 8).astype(np.int32) - 30), dtype)


def cast(values: object, dtype: str) -> HostArray:
    """Rounds through f32. What a cast does to a NaN varies, so NaN is set by its bits."""
    with np.errstate(all="ignore"):
        wide = np.asarray(values, np.float32)
        result = wide.astype(dtypes.numpy_dtype(dtype))
    as_bits(result)[np.isnan(wide)] = (1 << 8 * result.itemsize) - 1
    return result


def as_bits(array: HostArray) -> HostArray:
    return array.view(f"u{array.itemsize}")
