"""One way to handle NumPy, torch, CuPy and DLPack arrays, and a backend's own.

torch and CuPy are looked up among the modules already imported: whoever passes such an array has
imported its library, and nobody else should pay for that.
"""

import abc
import functools
import importlib
import importlib.util
import sys
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from samebits import dtypes
from samebits.errors import DeviceError, DTypeError
from samebits.layout import Extent

if TYPE_CHECKING:
    from samebits.backend import Backend

Array: TypeAlias = Any
HostArray: TypeAlias = np.ndarray[Any, Any]

HOST = "cpu"
ALIGNMENT = 16
_DLPACK_CPU = 1


class Place(NamedTuple):
    """Which library's arrays, on which device: `Place("torch", "cuda:0")`."""

    framework: str
    device: str


NUMPY = Place("numpy", HOST)


class DeviceArray(abc.ABC):
    """The base of a backend's own array type, for memory that NumPy, torch and CuPy cannot hold."""

    place: Place
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In elements."""
    dtype: str
    address: int
    """Of the first element, in bytes. It tells how an array is aligned, and whether two overlap."""
    backend: "Backend | None" = None
    """The one to use for this array where the caller names none."""

    @abc.abstractmethod
    def view(self, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> "DeviceArray":
        """The same memory, starting `offset` elements after this array's first."""

    @abc.abstractmethod
    def copy_from(self, source: "DeviceArray | HostArray", columns: "DeviceArray | None") -> None:
        """Fills this array with `source`, or with `source[:, columns]` if that is on the device."""

    @abc.abstractmethod
    def to_numpy(self) -> HostArray:
        """A copy on the host."""


def adopt(value: Any, argument: str) -> Array:
    """`value` as an array that the functions below take, sharing its memory where possible."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch is not None and isinstance(value, torch.Tensor):
        if value.layout != torch.strided or value.is_nested or not torch._C._has_storage(value):
            raise DTypeError(
                f"{argument} is a sparse, nested or traced tensor; expected a dense one"
            )
        return value.resolve_neg() if is_exotic(value) else value
    if isinstance(value, np.ndarray | np.generic):
        if hasattr(value, "mask"):
            raise DTypeError(f"{argument} is a masked array; expected a plain one")
        value = np.asarray(value)
        return value.astype(value.dtype.newbyteorder("="), order="C") if is_exotic(value) else value
    if isinstance(value, DeviceArray) or (cupy is not None and isinstance(value, cupy.ndarray)):
        return value
    if hasattr(value, "__dlpack_device__"):
        return _from_dlpack(value, argument)
    raise DTypeError(
        f"{argument} is a {type(value).__name__}; expected a NumPy, torch, CuPy or DLPack array"
    )


def is_exotic(value: Any) -> bool:
    """Whether `adopt` must copy, because the memory does not hold the values as they read."""
    if isinstance(value, np.ndarray):
        odd_strides = any(stride % (value.itemsize or 1) for stride in value.strides)
        return odd_strides or not value.dtype.isnative
    return hasattr(value, "is_neg") and bool(value.is_neg())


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


def place(array: Array) -> Place:
    if isinstance(array, np.ndarray):
        return NUMPY
    if isinstance(array, DeviceArray):
        return array.place
    if _is_torch(array):
        return Place("torch", str(array.device))
    return Place("cupy", f"cuda:{array.device.id}")


def _is_torch(array: Array) -> bool:
    return hasattr(array, "data_ptr")


def dtype(array: Array) -> str:
    return dtypes.name_of(array.dtype)


def extent(array: Array) -> Extent:
    return Extent(tuple(array.shape), dtype(array))


def strides(array: Array) -> tuple[int, ...]:
    """In elements."""
    if isinstance(array, DeviceArray):
        return array.strides
    if _is_torch(array):
        return tuple(array.stride())
    return tuple(stride // array.itemsize for stride in array.strides)


def address(array: Array) -> int:
    if isinstance(array, DeviceArray):
        return array.address
    if isinstance(array, np.ndarray):
        return int(array.__array_interface__["data"][0])
    return int(array.data_ptr() if _is_torch(array) else array.data.ptr)


def is_writable(array: Array) -> bool:
    if isinstance(array, np.ndarray):
        return array.flags.writeable
    if not _is_torch(array):
        return True
    frozen = array.is_inference() and not sys.modules["torch"].is_inference_mode_enabled()
    return not (array.requires_grad or frozen)


def mark_written(array: Array) -> None:
    """Lets autograd notice that a tensor which it saved has been overwritten."""
    if _is_torch(array) and not array.is_inference():
        sys.modules["torch"].autograd.graph.increment_version(array)


def view(array: Array, shape: tuple[int, ...], steps: tuple[int, ...], offset: int = 0) -> Array:
    """The same memory with other strides, `offset` elements after the array's first."""
    if isinstance(array, DeviceArray):
        return array.view(shape, steps, offset)
    if _is_torch(array):
        return array.detach().as_strided(shape, steps, array.storage_offset() + offset)
    byte_strides = tuple(step * array.itemsize for step in steps)
    if isinstance(array, np.ndarray):
        # NumPy's stride tricks lose dtypes that it does not know, such as bf16.
        as_strided = np.lib.stride_tricks.as_strided
        start = as_strided(array.view(f"u{array.itemsize}"), (offset + 1,), (array.itemsize,))
        return as_strided(start[offset:], shape, byte_strides).view(array.dtype)
    memory = array.data + offset * array.itemsize
    return sys.modules["cupy"].ndarray(shape, array.dtype, memory, byte_strides)


def empty(shape: tuple[int, ...], dtype: str, where: Place) -> Array:
    if where.framework == "numpy":
        return np.empty(shape, dtypes.numpy_dtype(dtype))
    library = sys.modules.get(where.framework) or importlib.import_module(where.framework)
    if where.framework == "torch":
        return library.empty(
            shape, dtype=getattr(library, dtype), device=_torch_device(where.device)
        )
    with library.cuda.Device(device_index(where)):
        return library.empty(shape, dtypes.numpy_dtype(dtype))


@functools.cache
def _torch_device(device: str) -> Any:
    """Parsing the name would be a third of an allocation's time."""
    return sys.modules["torch"].device(device)


@functools.cache
def device_index(where: Place) -> int:
    return int(where.device.partition(":")[2])


def current_gpu() -> str:
    """The GPU that the caller has selected in torch or CuPy, as after `torch.cuda.set_device`."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch is not None and torch.cuda.is_initialized():
        return f"cuda:{torch.cuda.current_device()}"
    if cupy is not None and cupy.cuda.is_available():
        return f"cuda:{cupy.cuda.runtime.getDevice()}"
    return "cuda:0"


def current_stream(where: Place) -> int:
    """The handle of the stream on which the caller's library is queueing work for a GPU."""
    library = sys.modules[where.framework]
    if where.framework == "torch":
        # The public call builds a Stream object, which takes longer than a launch.
        return int(library._C._cuda_getCurrentRawStream(device_index(where)))
    return int(library.cuda.get_current_stream(device_index(where)).ptr)


def is_capturing(where: Place) -> bool:
    """Whether the caller's stream is recording a CUDA graph, which no result can be read in."""
    if not where.device.startswith("cuda"):
        return False
    library = sys.modules[where.framework]
    if where.framework == "torch":
        return bool(library.cuda.is_current_stream_capturing())
    return bool(library.cuda.get_current_stream(device_index(where)).is_capturing())


def to_numpy(array: Array) -> HostArray:
    """The array on the host, sharing its memory if it is there already."""
    if isinstance(array, np.ndarray):
        return array
    if isinstance(array, DeviceArray):
        return array.to_numpy()
    if not _is_torch(array):
        with array.device:
            return np.asarray(as_integers(array).get()).view(array.dtype)
    if array.is_meta:
        raise DeviceError("a tensor on the meta device has no data")
    return np.asarray(as_integers(array).cpu().numpy()).view(dtypes.numpy_dtype(dtype(array)))


def from_numpy(host: HostArray, framework: str) -> Array:
    """A host array as the host array of `framework`, sharing its memory where that is allowed."""
    if framework != "torch":
        return host
    if not host.flags.writeable or any(stride < 0 for stride in host.strides):
        host = host.copy()
    torch = sys.modules["torch"]
    return torch.from_numpy(as_integers(host)).view(getattr(torch, dtype(host)))


def copy(source: Array, into: Array, columns: Array | None = None) -> None:
    """Fills `into` with `source`, or with `source[:, columns]`, on the stream of `into`."""
    if isinstance(into, DeviceArray):
        into.copy_from(source, columns)
        return
    framework = place(into).framework
    if framework == "cupy" and isinstance(source, np.ndarray) and into.flags.c_contiguous:
        with into.device:
            as_integers(into).set(np.asarray(as_integers(source), order="C"))
        return
    source = _as_framework(source, framework)
    columns = None if columns is None else _as_framework(columns, framework)
    if framework == "torch":
        if columns is None:
            as_integers(into).copy_(as_integers(source))
        else:
            sys.modules["torch"].index_select(source.detach(), 1, columns, out=into)
    elif framework == "numpy":
        as_integers(into)[...] = as_integers(source if columns is None else source[:, columns])
    else:
        with into.device:
            if columns is None:
                as_integers(into)[...] = as_integers(source)
            else:
                as_integers(source).take(columns, axis=1, out=as_integers(into))


def _as_framework(array: Array, framework: str) -> Array:
    if place(array).framework == framework:
        return array
    if framework == "numpy":
        return to_numpy(array)
    library = sys.modules[framework]
    if not isinstance(array, np.ndarray):
        return library.from_dlpack(array.detach() if _is_torch(array) else array)
    if framework == "torch":
        return from_numpy(array, framework)
    return library.asarray(as_integers(array)).view(array.dtype)


def _integer(itemsize: int) -> str:
    return f"int{8 * itemsize}"


def as_integers(array: Array) -> Array:
    """The same memory as integers, which every library moves without touching a NaN."""
    if _is_torch(array):
        return array.detach().view(getattr(sys.modules["torch"], _integer(array.itemsize)))
    return array.view(_integer(array.itemsize))


def as_bytes(array: Array) -> Array:
    """The same memory as uint8, for elements of one byte."""
    if isinstance(array, DeviceArray):
        view = array.view(array.shape, array.strides, 0)
        view.dtype = "uint8"
        return view
    return as_integers(array).view(sys.modules["torch"].uint8 if _is_torch(array) else "uint8")
