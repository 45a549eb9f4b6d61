"""torch's tensors."""

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from samebits.arrays import dtypes
from samebits.arrays.base import (
    ALIGNMENT,
    Adapter,
    Array,
    Extent,
    HostArray,
    Place,
    Shape,
    device_index,
)
from samebits.errors import DeviceError, DTypeError


class Torch(Adapter):
    def __init__(self) -> None:
        self._torch: Any = importlib.import_module("torch")
        self._plain = self._torch.Tensor, self._torch.nn.Parameter
        self._devices: dict[str, Any] = {}

    def _is_dense_kind(self, array: Array) -> bool:
        torch = self._torch
        return (
            array.layout is torch.strided and not array.is_nested and torch._C._has_storage(array)
        )

    def adopt(self, array: Array, argument: str) -> Array:
        if not self._is_dense_kind(array):
            raise DTypeError(
                f"{argument} is a sparse, nested or traced tensor; expected a dense one"
            )
        return array.resolve_neg() if array.is_neg() else array

    def is_exotic(self, array: Array) -> bool:
        return bool(array.is_neg())

    def is_writable(self, array: Array) -> bool:
        frozen = array.is_inference() and not self._torch.is_inference_mode_enabled()
        return not (array.requires_grad or frozen)

    def mark_written(self, array: Array) -> None:
        if not array.is_inference():
            self._torch.autograd.graph.increment_version(array)

    def strides(self, array: Array) -> Shape:
        return tuple(array.stride())

    def reinterpret(self, array: Array, dtype: str) -> Array:
        return array.detach().view(getattr(self._torch, dtype))

    def selected_gpu(self) -> str | None:
        cuda = self._torch.cuda
        return f"cuda:{cuda.current_device()}" if cuda.is_initialized() else None

    def is_capturing(self, where: Place) -> bool:
        return where.device.startswith("cuda") and self._torch.cuda.is_current_stream_capturing()

    def current_stream(self, where: Place) -> int:
        # The public call builds a Stream object, which takes longer than a launch.
        return self._torch._C._cuda_getCurrentRawStream(device_index(where))

    def captured(self, work: Callable[[], None], where: Place) -> Callable[[], None]:
        cuda, index = self._torch.cuda, device_index(where)
        graph = cuda.CUDAGraph()
        # `torch.cuda.graph` would also empty the allocator's cache, which takes many steps' time.
        with cuda.device(index), cuda.stream(cuda.Stream(index)):
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        return graph.replay

    def trim(self, array: Array) -> None:
        if array.is_cuda:
            self._torch.cuda.empty_cache()

    def empty(self, extent: Extent, where: Place) -> Array:
        torch = self._torch
        # Parsing the name would be a third of an allocation's time.
        if (device := self._devices.get(where.device)) is None:
            device = self._devices[where.device] = torch.device(where.device)
        return torch.empty(extent.shape, dtype=getattr(torch, extent.dtype), device=device)

    def place(self, array: Array) -> Place:
        return Place("torch", str(array.device))

    def address(self, array: Array) -> int:
        return array.data_ptr()

    def kind(self, array: Array) -> tuple[Any, ...] | None:
        if type(array) not in self._plain or not self._is_dense_kind(array) or array.is_neg():
            return None
        dense = array.is_contiguous() and not array.data_ptr() % ALIGNMENT
        return (array.device, array.dtype, array.shape) if dense else None

    def view(self, array: Array, shape: Shape, steps: Shape, offset: int) -> Array:
        return array.detach().as_strided(shape, steps, array.storage_offset() + offset)

    def to_numpy(self, array: Array) -> HostArray:
        if array.is_meta:
            raise DeviceError("a tensor on the meta device has no data")
        dtype = dtypes.numpy_dtype(dtypes.name_of(array.dtype))
        return np.asarray(self.as_integers(array).cpu().numpy()).view(dtype)

    def take(self, array: Array) -> Array:
        if not isinstance(array, np.ndarray):
            return self._torch.from_dlpack(array)
        if not array.flags.writeable or any(stride < 0 for stride in array.strides):
            array = array.copy()
        integers = self._torch.from_numpy(array.view(f"i{array.itemsize}"))
        return self.reinterpret(integers, dtypes.name_of(array.dtype))

    def copy(self, source: Array, into: Array, columns: Array | None) -> None:
        if columns is None:
            self.as_integers(into).copy_(self.as_integers(source))
        else:
            # index_select would end the process on a negative column.
            self._torch.ops.aten.index.Tensor_out(source.detach(), [None, columns], out=into)
