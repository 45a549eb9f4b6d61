"""NumPy's arrays."""

from typing import Any

import numpy as np

from samebits.arrays import dtypes
from samebits.arrays.base import ALIGNMENT, NUMPY, Adapter, Array, Extent, HostArray, Place, Shape
from samebits.errors import DTypeError


class Numpy(Adapter):
    def adopt(self, array: Array, argument: str) -> Array:
        if hasattr(array, "mask"):
            raise DTypeError(f"{argument} is a masked array; expected a plain one")
        array = np.asarray(array)
        if self.is_exotic(array):
            return array.astype(array.dtype.newbyteorder("="), order="C")
        return array

    def is_exotic(self, array: Array) -> bool:
        odd_strides = any(stride % (array.itemsize or 1) for stride in array.strides)
        return odd_strides or not array.dtype.isnative

    def is_writable(self, array: Array) -> bool:
        return bool(array.flags.writeable)

    def empty(self, extent: Extent, where: Place) -> Array:
        return np.empty(extent.shape, dtypes.numpy_dtype(extent.dtype))

    def place(self, array: Array) -> Place:
        return NUMPY

    def address(self, array: Array) -> int:
        return int(array.__array_interface__["data"][0])

    def kind(self, array: Array) -> tuple[Any, ...] | None:
        plain = type(array) is np.ndarray and array.dtype.isnative and array.flags.c_contiguous
        return (array.dtype, array.shape) if plain and not self.address(array) % ALIGNMENT else None

    def view(self, array: Array, shape: Shape, steps: Shape, offset: int) -> Array:
        # NumPy's stride tricks lose dtypes that it does not know, such as bf16.
        as_strided, itemsize = np.lib.stride_tricks.as_strided, array.itemsize
        start = as_strided(array.view(f"u{itemsize}"), (offset + 1,), (itemsize,))
        return as_strided(start[offset:], shape, [s * itemsize for s in steps]).view(array.dtype)

    def to_numpy(self, array: Array) -> HostArray:
        return array

    def take(self, array: Array) -> Array:
        return array

    def copy(self, source: Array, into: Array, columns: Array | None) -> None:
        self.as_integers(into)[...] = self.as_integers(
            source if columns is None else source[:, columns]
        )
