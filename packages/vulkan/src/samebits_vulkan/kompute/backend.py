"""The backend for programs that are built on Kompute."""

import dataclasses
import importlib
import math
import weakref
from collections.abc import Sequence
from typing import Any

from samebits import ArgumentError, BackendUnavailableError, DTypeError, ShapeError
from samebits.arrays import dtypes
from samebits.backend import Device, Extent, Place
from samebits.formats.layout import check_shape
from samebits_vulkan.array import VulkanArray
from samebits_vulkan.backend import ShaderBackend
from samebits_vulkan.capabilities import Capabilities
from samebits_vulkan.heap import Memory
from samebits_vulkan.kompute.runtime import KomputeRuntime
from samebits_vulkan.native import adapters
from samebits_vulkan.runtime import Runtime


class KomputeBackend(ShaderBackend):
    """Runs on a `kp.Manager`: the caller's, or a new one on the default device.

    Pass it as `backend=`. Its arrays and prepared weights belong to this object.
    """

    name = "kompute"

    def __init__(self, manager: Any = None) -> None:
        super().__init__()
        try:
            self._kp = kp = importlib.import_module("kp")
        except ImportError as error:
            fix = "pip install ./packages/core './packages/vulkan[kompute]'"
            raise BackendUnavailableError("Kompute is not installed", fix) from error
        # This comes first and raises if there is no driver, where Kompute would abort.
        usable = adapters.preferred()
        if manager is not None and not isinstance(manager, kp.Manager):
            raise DTypeError(f"manager is a {type(manager).__name__}; expected a kp.Manager")
        self._shares_manager = manager is not None
        manager = kp.Manager(usable[0].number) if manager is None else manager
        name = manager.get_device_properties()["device_name"]
        adapter = next((each for each in usable if each.device.name == name), None)
        if adapter is None:
            raise BackendUnavailableError(f"the Manager's device, {name}, cannot run the shaders")
        self._own = KomputeRuntime(kp, manager, adapter.capabilities, adapter.heap_bytes)
        driver = f"{adapter.device.driver}, Kompute {kp.__version__}"
        self._device = dataclasses.replace(adapter.device, id=self._own.place.device, driver=driver)
        # One for each tensor, so that core can tell when two arrays overlap.
        self._wrapped: weakref.WeakValueDictionary[Any, Memory] = weakref.WeakValueDictionary()

    def probe(self) -> Sequence[Device]:
        return [self._device]

    def _open(self, place: Place) -> Runtime:
        return self._own

    def _default_device(self) -> Capabilities:
        return self._own.capabilities

    def wrap(
        self, tensor: Any, shape: Sequence[int] | None = None, dtype: Any = None
    ) -> VulkanArray:
        """A tensor of this Manager as an array, for an operand or for `out=`. Nothing is copied.

        Operations use the tensor's memory on the device, so sync it as for your own shaders.
        `dtype` may be narrower than the tensor's 32 bits. By default the array is flat.
        """
        if not isinstance(tensor, self._kp.Tensor) or not tensor.size():
            raise DTypeError(f"tensor is a {type(tensor).__name__}; expected a live kp.Tensor")
        if not self._shares_manager:
            raise ArgumentError("this backend has a Manager of its own; pass it the tensor's")
        on_host = tensor.tensor_type() != self._kp.TensorTypes.storage
        own = tensor.data().dtype.name if on_host else "float32"
        name = own if dtype is None else dtypes.movable_name(dtype, "dtype")
        if dtypes.numpy_dtype(own).itemsize != 4:
            raise DTypeError(f"tensor is {own}; expected one of 32-bit elements")
        nbytes, most = 4 * tensor.size(), self._own.capabilities.binding_bytes
        if nbytes > most:
            raise ArgumentError(f"tensor has {nbytes} bytes, and the device can bind {most}")
        count = nbytes // dtypes.numpy_dtype(name).itemsize
        sizes = (count,) if shape is None else check_shape(shape)
        if math.prod(sizes) > count:
            raise ShapeError(f"shape is {sizes}; the tensor holds {count} elements of {name}")
        memory = self._wrapped.get(tensor)
        if memory is None:
            memory = self._wrapped[tensor] = self._own.heap.adopt(tensor, nbytes)
        return VulkanArray(self, self._own, memory, Extent(sizes, name))
