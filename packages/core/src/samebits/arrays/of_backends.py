"""A backend's own arrays."""

import abc
import math
from typing import Any

from samebits.arrays.base import ALIGNMENT, Adapter, Array, HostArray, Place, Shape


class DeviceArray(abc.ABC):
    """The base of a backend's own array type, for memory that NumPy, torch and CuPy cannot hold."""

    place: Place
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """The strides, in elements."""
    dtype: str
    address: int
    """The byte address of the first element, from which core tells alignment and overlap."""
    backend: Any = None
    """The `Backend` to use for this array where the caller names none."""

    @abc.abstractmethod
    def view(self, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> "DeviceArray":
        """The same memory, starting `offset` elements after this array's first."""

    @abc.abstractmethod
    def copy_from(self, source: "DeviceArray | HostArray", columns: "DeviceArray | None") -> None:
        """Fills this array with `source`, or with `source[:, columns]` if that is on the device."""

    @abc.abstractmethod
    def to_numpy(self) -> HostArray:
        """A copy on the host."""

    def trim_allocator(self) -> None:
        """Releases the unused memory that this array's allocator has cached, if any."""
        return None


class Own(Adapter):
    def strides(self, array: Array) -> Shape:
        return array.strides

    def reinterpret(self, array: Array, dtype: str) -> Array:
        view = array.view(array.shape, array.strides, 0)
        view.dtype = dtype
        return view

    def place(self, array: Array) -> Place:
        return array.place

    def address(self, array: Array) -> int:
        return array.address

    def kind(self, array: Array) -> tuple[Any, ...] | None:
        shape = array.shape
        sides = enumerate(zip(shape, array.strides, strict=True), 1)
        dense = all(size == 1 or step == math.prod(shape[after:]) for after, (size, step) in sides)
        usual = dense and not array.address % ALIGNMENT
        return (array.place, array.backend, array.dtype, shape) if usual else None

    def view(self, array: Array, shape: Shape, steps: Shape, offset: int) -> Array:
        return array.view(shape, steps, offset)

    def to_numpy(self, array: Array) -> HostArray:
        return array.to_numpy()

    def trim(self, array: Array) -> None:
        array.trim_allocator()

    def take(self, array: Array) -> Array:
        return array

    def copy(self, source: Array, into: Array, columns: Array | None) -> None:
        into.copy_from(source, columns)
