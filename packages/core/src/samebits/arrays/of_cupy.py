"""CuPy's arrays. They are moved as integers, since CuPy has no kernels for bf16 or float8."""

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


class Cupy(Adapter):
    def __init__(self) -> None:
        self._cupy: Any = importlib.import_module("cupy")

    def selected_gpu(self) -> str | None:
        cuda = self._cupy.cuda
        return f"cuda:{cuda.runtime.getDevice()}" if cuda.is_available() else None

    def is_capturing(self, where: Place) -> bool:
        return self._cupy.cuda.get_current_stream(device_index(where)).is_capturing()

    def current_stream(self, where: Place) -> int:
        return self._cupy.cuda.get_current_stream(device_index(where)).ptr

    def captured(self, work: Callable[[], None], where: Place) -> Callable[[], None]:
        cuda = self._cupy.cuda
        device, pool = cuda.Device(device_index(where)), cuda.MemoryPool()
        with device, cuda.using_allocator(pool.malloc), cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            try:
                work()
            finally:
                graph = stream.end_capture()

        # The graph uses whatever a copy took from this pool, so the two live equally long.
        def replay(pool: Any = pool) -> None:
            with device:
                graph.launch()

        return replay

    def trim(self, array: Array) -> None:
        with array.device:
            self._cupy.get_default_memory_pool().free_all_blocks()

    def empty(self, extent: Extent, where: Place) -> Array:
        with self._cupy.cuda.Device(device_index(where)):
            return self._cupy.empty(extent.shape, dtypes.numpy_dtype(extent.dtype))

    def place(self, array: Array) -> Place:
        return Place("cupy", f"cuda:{array.device.id}")

    def address(self, array: Array) -> int:
        return array.data.ptr

    def kind(self, array: Array) -> tuple[Any, ...] | None:
        plain = type(array) is self._cupy.ndarray and array.flags.c_contiguous
        dense = plain and not array.data.ptr % ALIGNMENT
        return (array.data.device_id, array.dtype, array.shape) if dense else None

    def view(self, array: Array, shape: Shape, steps: Shape, offset: int) -> Array:
        memory = array.data + offset * array.itemsize
        byte_strides = tuple(step * array.itemsize for step in steps)
        return self._cupy.ndarray(shape, array.dtype, memory, byte_strides)

    def to_numpy(self, array: Array) -> HostArray:
        with array.device:
            return np.asarray(self.as_integers(array).get()).view(array.dtype)

    def take(self, array: Array) -> Array:
        if isinstance(array, np.ndarray):
            return array  # `copy` uploads it, on the right device.
        return self._cupy.from_dlpack(array.detach() if hasattr(array, "detach") else array)

    def copy(self, source: Array, into: Array, columns: Array | None) -> None:
        source, target = self.as_integers(source), self.as_integers(into)
        with into.device:
            if columns is not None:
                self._cupy.asarray(source).take(self._cupy.asarray(columns), axis=1, out=target)
            elif isinstance(source, np.ndarray) and into.flags.c_contiguous:
                target.set(np.asarray(source, order="C"))
            else:
                target[...] = self._cupy.asarray(source)
