"""One way to handle NumPy, torch, CuPy and DLPack arrays, and a backend's own.

Each library has one adapter, found by an array's type. torch and CuPy are looked up among the
modules already imported: whoever passes such an array has imported its library, and nobody else
should pay for that.
"""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from samebits.arrays import dtypes
from samebits.arrays.base import (
    ALIGNMENT,
    HOST,
    NUMPY,
    Adapter,
    Array,
    Extent,
    HostArray,
    Place,
    Shape,
    device_index,
)
from samebits.arrays.of_backends import DeviceArray, Own
from samebits.arrays.of_cupy import Cupy
from samebits.arrays.of_numpy import Numpy
from samebits.arrays.of_torch import Torch
from samebits.errors import DeviceError, DTypeError

__all__ = [
    "ALIGNMENT",
    "HOST",
    "NUMPY",
    "Array",
    "DeviceArray",
    "Extent",
    "HostArray",
    "Place",
    "Shape",
    "device_index",
]

_DLPACK_CPU = 1
_LIBRARIES: dict[str, type[Adapter]] = {"numpy": Numpy, "torch": Torch, "cupy": Cupy}


@functools.cache
def _named(framework: str) -> Adapter:
    return _LIBRARIES.get(framework, Own)()


def _search(kind: type) -> Adapter | None:
    if issubclass(kind, DeviceArray):
        return _named("own")
    if issubclass(kind, np.ndarray | np.generic):
        return _named("numpy")
    for library, name in (("torch", "Tensor"), ("cupy", "ndarray")):
        if issubclass(kind, getattr(sys.modules.get(library), name, ())):
            return _named(library)
    return None


_find: Callable[[type], Adapter | None] = functools.cache(_search)


def _of(array: Array) -> Adapter:
    if (adapter := _find(type(array))) is None:
        raise DTypeError(f"a {type(array).__name__} is not an array")
    return adapter


def adopt(value: Any, argument: str) -> Array:
    """`value` as an array that the functions below take, sharing its memory where possible."""
    if (adapter := _find(type(value))) is not None:
        return adapter.adopt(value, argument)
    if hasattr(value, "__dlpack_device__"):
        return _from_dlpack(value, argument)
    raise DTypeError(
        f"{argument} is a {type(value).__name__}; expected a NumPy, torch, CuPy or DLPack array"
    )


def _from_dlpack(value: Any, argument: str) -> Array:
    on_host = value.__dlpack_device__()[0] == _DLPACK_CPU
    # NumPy cannot import bf16 through DLPack, so torch gets a turn on the host too.
    libraries = ["numpy", "torch"] if on_host else ["torch", "cupy"]
    if not on_host and "torch" not in sys.modules:
        libraries.reverse()
    problem = "neither torch nor CuPy is installed"
    for library in filter(importlib.util.find_spec, libraries):
        try:
            return importlib.import_module(library).from_dlpack(value)
        except (BufferError, RuntimeError, TypeError) as error:
            problem = str(error)
    raise DeviceError(f"{argument} is a DLPack array that cannot be imported: {problem}")


def is_exotic(value: Any) -> bool:
    """Whether `adopt` must copy, because the memory does not hold the values as they read."""
    return (adapter := _find(type(value))) is not None and adapter.is_exotic(value)


def kind(value: Any) -> tuple[Any, ...] | None:
    """A key for a plain, dense, aligned array: its device, dtype and shape. Otherwise None.

    Every eager matmul asks, so this makes as few calls into the array's library as it can.
    """
    return None if (adapter := _find(type(value))) is None else adapter.kind(value)


def place(array: Array) -> Place:
    return _of(array).place(array)


def dtype(array: Array) -> str:
    return dtypes.name_of(array.dtype)


def extent(array: Array) -> Extent:
    return Extent(tuple(array.shape), dtype(array))


def strides(array: Array) -> Shape:
    """The strides, in elements."""
    return _of(array).strides(array)


def address(array: Array) -> int:
    return _of(array).address(array)


def is_writable(array: Array) -> bool:
    return _of(array).is_writable(array)


def mark_written(array: Array) -> None:
    """Lets autograd notice that a tensor which it saved has been overwritten."""
    _of(array).mark_written(array)


def view(array: Array, shape: Shape, steps: Shape, offset: int = 0) -> Array:
    """The same memory with other strides, `offset` elements after the array's first."""
    return _of(array).view(array, shape, steps, offset)


def as_integers(array: Array) -> Array:
    """The same memory as integers, which every library moves without touching a NaN."""
    return _of(array).as_integers(array)


def as_bytes(array: Array) -> Array:
    """The same memory as uint8, for elements of one byte."""
    return _of(array).reinterpret(array, "uint8")


def empty(shape: Shape, dtype: str, where: Place) -> Array:
    return _named(where.framework).empty(Extent(shape, dtype), where)


def to_numpy(array: Array) -> HostArray:
    """The array on the host, sharing its memory if it is there already."""
    return _of(array).to_numpy(array)


def from_numpy(host: HostArray, framework: str) -> Array:
    """A host array as the host array of `framework`, sharing its memory where that is allowed."""
    return _named(framework).take(host)


def copy(source: Array, into: Array, columns: Array | None = None) -> None:
    """Fills `into` with `source`, or with `source[:, columns]`, on the stream of `into`.

    A column of -1 stands for any one of the source's.
    """
    adapter = _of(into)

    def taken(array: Array) -> Array:
        if array is None or _of(array) is adapter:
            return array
        return adapter.take(to_numpy(array) if isinstance(adapter, Numpy) else array)

    adapter.copy(taken(source), into, taken(columns))


def current_gpu() -> str:
    """The GPU that the caller has selected in torch or CuPy, as after `torch.cuda.set_device`."""
    imported = (_named(library) for library in ("torch", "cupy") if sys.modules.get(library))
    return next(filter(None, (adapter.selected_gpu() for adapter in imported)), "cuda:0")


def current_stream(where: Place) -> int:
    """The handle of the stream on which the caller's library is queueing work for a GPU."""
    return _named(where.framework).current_stream(where)


def is_capturing(where: Place) -> bool:
    """Whether that stream is recording a CUDA graph, during which no result can be read."""
    return _named(where.framework).is_capturing(where)


def captured(work: Callable[[], None], where: Place) -> Callable[[], None]:
    """`work` as a CUDA graph, which runs on the stream that is current then. Elsewhere, itself."""
    on_cuda = where.device.startswith("cuda")
    return _named(where.framework).captured(work, where) if on_cuda else work


def trim(array: Array) -> None:
    """Releases the unused memory that this array's allocator has cached."""
    _of(array).trim(array)
