"""An array in a Vulkan device's memory."""

import math
from typing import Any

import numpy as np

from samebits import ArgumentError, DeviceError, ShapeError, arrays
from samebits.arrays import HostArray, dtypes, striding
from samebits.backend import Backend, DeviceArray, Extent
from samebits_vulkan import copying
from samebits_vulkan.heap import Memory
from samebits_vulkan.kernel import Window
from samebits_vulkan.runtime import Runtime


class VulkanArray(DeviceArray):
    """Made by `samebits.to_device` and by operations on such arrays; read by `samebits.to_host`.

    Slices, `.T` and `reshape` of a dense array are views. The memory is freed with the last view.
    """

    backend: Backend

    def __init__(
        self,
        backend: Backend,
        runtime: Runtime,
        memory: Memory,
        extent: Extent,
        steps: tuple[int, ...] | None = None,
        offset_bytes: int = 0,
    ) -> None:
        self.backend, self.place = backend, runtime.place
        self.shape, self.dtype = extent
        self.strides = striding.dense_strides(self.shape) if steps is None else steps
        self.itemsize = dtypes.numpy_dtype(self.dtype).itemsize
        self.address = memory.block.address + memory.offset + offset_bytes
        self._runtime, self._memory, self._offset = runtime, memory, offset_bytes

    def __repr__(self) -> str:
        return f"VulkanArray(shape={self.shape}, dtype={self.dtype}, device={self.place.device})"

    def __reduce__(self) -> tuple[Any, ...]:
        raise ArgumentError("a VulkanArray cannot be saved or copied; use samebits.to_host(array)")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        """Without this, NumPy would walk the array element by element."""
        raise DeviceError(f"the array is on {self.place.device}; use samebits.to_host(array)")

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    @property
    def T(self) -> "VulkanArray":
        return self.view(self.shape[::-1], self.strides[::-1], 0)

    def __getitem__(self, key: Any) -> "VulkanArray":
        """Takes integers, slices with a positive step, None and an ellipsis."""
        parts = key if isinstance(key, tuple) else (key,)
        for part in parts:
            plain = isinstance(part, int | np.integer | slice) and not isinstance(part, bool)
            if not (plain or part is None or part is ...) or (getattr(part, "step", 1) or 1) < 0:
                raise ArgumentError(f"index is {part!r}; expected an integer or a forward slice")
        shape = np.broadcast_to(np.uint8(0), self.shape)[parts].shape  # NumPy checks the index.
        at = parts.index(...) if ... in parts else len(parts)
        unnamed = self.ndim - sum(part is not None and part is not ... for part in parts)
        axes, steps, offset = zip(self.shape, self.strides, strict=True), [], 0
        for part in (*parts[:at], *[slice(None)] * unnamed, *parts[at + 1 :]):
            size, stride = (1, 0) if part is None else next(axes)
            taken = range(size)[slice(None) if part is None else part]
            offset += stride * (taken.start if isinstance(taken, range) else taken)
            steps += [stride * taken.step] if isinstance(taken, range) else []
        return self.view(shape, tuple(steps), 0 if 0 in shape else offset)

    def reshape(self, *shape: Any) -> "VulkanArray":
        """A view if this array is dense, and a copy otherwise."""
        try:
            sizes = np.broadcast_to(np.uint8(0), self.shape).reshape(*shape).shape
        except (TypeError, ValueError) as error:
            raise ShapeError(f"an array of shape {self.shape}: {error}") from None
        return self._dense().view(sizes, striding.dense_strides(sizes), 0)

    def view(self, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> "VulkanArray":
        start = self._offset + offset * self.itemsize
        reach = sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
        outside = start < 0 or start + (reach + 1) * self.itemsize > self._memory.nbytes
        if min(strides, default=0) < 0 or (outside and 0 not in shape):
            raise ArgumentError(f"a view of shape {shape} and strides {strides} leaves its array")
        extent = Extent(tuple(shape), self.dtype)
        return VulkanArray(self.backend, self._runtime, self._memory, extent, tuple(strides), start)

    def copy_from(self, source: Any, columns: Any) -> None:
        if isinstance(source, VulkanArray):
            device = self._runtime.capabilities
            if columns is not None and source._whole_rows_bytes() > device.window_bytes:
                source = source._dense()
            self._runtime.launch(copying.plan(source, self, columns, device))
        elif striding.is_dense(self):
            data = np.ascontiguousarray(arrays.as_integers(source)).reshape(-1).view(np.uint8)
            self._runtime.write(self._memory, self._offset, data)
        else:
            dense = self._empty()
            dense.copy_from(source, None)
            self.copy_from(dense, None)

    def to_numpy(self) -> HostArray:
        dense, data = self._dense(), np.empty(self.nbytes, np.uint8)
        self._runtime.read(dense._memory, dense._offset, data)
        return data.view(dtypes.numpy_dtype(self.dtype)).reshape(self.shape)

    def trim_allocator(self) -> None:
        self._runtime.heap.drop_idle()

    def _window(self, start_bytes: int, stop_bytes: int) -> Window:
        """Counted from the first element."""
        return Window(self._memory, self._offset + start_bytes, self._offset + stop_bytes)

    def _whole_rows_bytes(self) -> int:
        return self.shape[-1] * self.strides[-1] * self.itemsize

    def _empty(self) -> "VulkanArray":
        memory = self._runtime.allocate(self.nbytes)
        return VulkanArray(self.backend, self._runtime, memory, Extent(self.shape, self.dtype))

    def _dense(self) -> "VulkanArray":
        if striding.is_dense(self):
            return self
        dense = self._empty()
        dense.copy_from(self, None)
        return dense
