"""Buffers, each with a device allocation of its own."""

from typing import Any, NamedTuple

import numpy as np

from samebits import OutOfMemoryError
from samebits.arrays import HostArray
from samebits_vulkan.native import api
from samebits_vulkan.native.adapters import Adapter


class Buffer(NamedTuple):
    handle: Any
    memory: Any


class Allocator:
    def __init__(self, adapter: Adapter, device: Any) -> None:
        self._device, self._name = device, adapter.device.name
        self._most_bytes = adapter.buffer_bytes
        found = api.binding().vkGetPhysicalDeviceMemoryProperties(adapter.handle)
        self._types = [
            (kind.propertyFlags, found.memoryHeaps[kind.heapIndex].size)
            for kind in found.memoryTypes[0 : found.memoryTypeCount]
        ]

    def on_device(self, nbytes: int) -> Buffer:
        return self._create(nbytes, api.binding().VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT, 0)

    def mapped(self, nbytes: int) -> tuple[Buffer, HostArray]:
        """A buffer that the host can read and write, and its bytes."""
        vk = api.binding()
        visible = vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
        buffer, data = (
            self._create(nbytes, visible, vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT),
            vk.ffi.new("void**"),
        )
        api.call("vkMapMemory", self._device, buffer.memory, 0, nbytes, 0, data)
        return buffer, np.frombuffer(vk.ffi.buffer(data[0], nbytes), np.uint8)

    def destroy(self, buffer: Buffer) -> None:
        vk = api.binding()
        vk.lib.vkDestroyBuffer(self._device, buffer.handle, vk.ffi.NULL)
        vk.lib.vkFreeMemory(self._device, buffer.memory, vk.ffi.NULL)

    def _create(self, nbytes: int, required: int, liked: int) -> Buffer:
        vk = api.binding()
        kinds = [
            index
            for index, (flags, heap_bytes) in enumerate(self._types)
            if flags & required == required and nbytes <= heap_bytes
        ]
        usage = vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
        buffer = Buffer(vk.ffi.NULL, vk.ffi.NULL)
        try:
            if nbytes > self._most_bytes:
                raise OutOfMemoryError(f"its maxBufferSize is {self._most_bytes}")
            if not kinds:
                raise OutOfMemoryError("it has no heap that large")
            info = vk.VkBufferCreateInfo(
                size=nbytes, usage=usage | vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT
            )
            buffer = buffer._replace(handle=api.create("Buffer", self._device, info))
            needs = vk.vkGetBufferMemoryRequirements(self._device, buffer.handle)
            # Drivers list their faster types first.
            kinds = [index for index in kinds if needs.memoryTypeBits >> index & 1]
            kind = next((i for i in kinds if self._types[i][0] & liked == liked), kinds[0])
            wanted = vk.VkMemoryAllocateInfo(allocationSize=needs.size, memoryTypeIndex=kind)
            memory = vk.ffi.new("VkDeviceMemory*")
            api.call("vkAllocateMemory", self._device, api.pointer(wanted), vk.ffi.NULL, memory)
            buffer = buffer._replace(memory=memory[0])
            api.call("vkBindBufferMemory", self._device, buffer.handle, buffer.memory, 0)
        except OutOfMemoryError as error:
            self.destroy(buffer)
            raise OutOfMemoryError(
                f"{self._name} cannot allocate {nbytes} bytes: {error}"
            ) from None
        return buffer
