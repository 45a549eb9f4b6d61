"""How an array is described, and what samebits asks of each array library."""

import abc
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from samebits.arrays import dtypes

Array: TypeAlias = Any
HostArray: TypeAlias = np.ndarray[Any, Any]
Shape: TypeAlias = tuple[int, ...]

HOST = "cpu"
ALIGNMENT = 16


class Place(NamedTuple):
    """Which library's arrays, on which device: `Place("torch", "cuda:0")`."""

    framework: str
    device: str


NUMPY = Place("numpy", HOST)


class Extent(NamedTuple):
    """The shape and element type of a dense buffer."""

    shape: Shape
    dtype: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * dtypes.numpy_dtype(self.dtype).itemsize


def device_index(where: Place) -> int:
    return int(where.device.partition(":")[2])


class Adapter(abc.ABC):
    """One array library. The functions of `samebits.arrays` say what each method does."""

    def adopt(self, array: Array, argument: str) -> Array:
        return array

    def is_exotic(self, array: Array) -> bool:
        return False

    def is_writable(self, array: Array) -> bool:
        return True

    def mark_written(self, array: Array) -> None:
        return None

    def strides(self, array: Array) -> Shape:
        return tuple(stride // array.itemsize for stride in array.strides)

    def reinterpret(self, array: Array, dtype: str) -> Array:
        return array.view(dtypes.numpy_dtype(dtype))

    def as_integers(self, array: Array) -> Array:
        itemsize = dtypes.numpy_dtype(dtypes.name_of(array.dtype)).itemsize
        return self.reinterpret(array, f"int{8 * itemsize}")

    def selected_gpu(self) -> str | None:
        return None

    def is_capturing(self, where: Place) -> bool:
        return False

    def current_stream(self, where: Place) -> int:
        return 0

    def captured(self, work: Callable[[], None], where: Place) -> Callable[[], None]:
        return work

    def trim(self, array: Array) -> None:
        return None

    def empty(self, extent: Extent, where: Place) -> Array:
        raise NotImplementedError(f"{where.framework} arrays come from their backend's alloc")

    @abc.abstractmethod
    def place(self, array: Array) -> Place: ...

    @abc.abstractmethod
    def address(self, array: Array) -> int: ...

    @abc.abstractmethod
    def kind(self, array: Array) -> tuple[Any, ...] | None: ...

    @abc.abstractmethod
    def view(self, array: Array, shape: Shape, steps: Shape, offset: int) -> Array: ...

    @abc.abstractmethod
    def to_numpy(self, array: Array) -> HostArray: ...

    @abc.abstractmethod
    def take(self, array: Array) -> Array:
        """A NumPy array, or another library's on the same device, as one that `copy` can read."""

    @abc.abstractmethod
    def copy(self, source: Array, into: Array, columns: Array | None) -> None: ...
