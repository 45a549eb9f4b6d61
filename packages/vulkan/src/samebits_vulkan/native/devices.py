"""The runtime of one device. A process opens each device once, and keeps it."""

import atexit
import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from samebits import BackendUnavailableError, DeviceLostError, Error
from samebits.arrays import HostArray
from samebits.backend import Place
from samebits_vulkan.heap import Heap, Memory
from samebits_vulkan.kernel import Launch
from samebits_vulkan.native import adapters, api
from samebits_vulkan.native.adapters import Adapter
from samebits_vulkan.native.memory import Allocator, Buffer
from samebits_vulkan.native.queue import Queue
from samebits_vulkan.runtime import DriverError, Runtime

_STAGING_BYTES = 16 << 20


class _Batches(threading.local):
    depth = 0
    """How many `samebits.batch` this thread is within."""
    captured: list[Launch] | None = None
    """While this thread records, its launches go here and not to the device."""


_batches = _Batches()
_opened: dict[str, "NativeRuntime"] = {}
_opening = threading.Lock()


def open_device(id: str) -> "NativeRuntime":
    if id not in _opened:
        with _opening:
            if id not in _opened:
                (adapter,) = (each for each in adapters.preferred() if each.device.id == id)
                try:
                    _opened[id] = NativeRuntime(adapter)
                except DriverError as error:
                    raise BackendUnavailableError(f"{adapter.device.name}: {error}") from None
    return _opened[id]


@contextlib.contextmanager
def batch() -> Iterator[None]:
    depth = _batches.depth
    try:
        _batches.depth = depth + 1
        yield
    finally:
        _batches.depth = depth
        for runtime in list(_opened.values()):
            if runtime.queue.pending and runtime.lost is None:
                runtime.launch(())


def _create_device(adapter: Adapter) -> Any:
    vk, capabilities = api.binding(), adapter.capabilities
    matrices, extensions, features = capabilities.matrices is not None, [*adapter.extensions], None
    if matrices:
        extensions.append(adapters.MATRIX_EXTENSION)
        own = vk.VkPhysicalDeviceCooperativeMatrixFeaturesKHR(cooperativeMatrix=True)
    if matrices or capabilities.dot_product:
        older = vk.VkPhysicalDeviceVulkan12Features(
            pNext=own if matrices else None,
            shaderInt8=True,
            vulkanMemoryModel=matrices,
            vulkanMemoryModelDeviceScope=matrices,
        )
        features = vk.VkPhysicalDeviceVulkan13Features(
            pNext=older,
            shaderIntegerDotProduct=capabilities.dot_product,
            maintenance4=matrices,
            subgroupSizeControl=matrices,
            computeFullSubgroups=matrices,
        )
    queues = [
        vk.VkDeviceQueueCreateInfo(queueFamilyIndex=adapter.queue_family, pQueuePriorities=[1.0])
    ]
    info = vk.VkDeviceCreateInfo(
        pNext=features, pQueueCreateInfos=queues, ppEnabledExtensionNames=extensions
    )
    return api.create("Device", adapter.handle, info)


class NativeRuntime(Runtime):
    def __init__(self, adapter: Adapter) -> None:
        super().__init__(Place("vulkan", adapter.device.id), adapter.capabilities)
        self.adapter, self.device = adapter, _create_device(adapter)
        self._lock = threading.Lock()
        self.lost: str | None = None
        self._allocator = Allocator(adapter, self.device)
        self.queue = Queue(adapter, self.device)
        self.heap = Heap(self._allocator.on_device, self._destroy, self._lock, adapter.heap_bytes)
        self._staging, self._staged = self._allocator.mapped(_STAGING_BYTES)
        self._staging_used = 0
        atexit.register(self._close)

    def _check_alive(self) -> None:
        self._check_process()
        if self.lost is not None:
            raise DeviceLostError(self.lost)

    def with_queue(self, record: Callable[[Queue], object]) -> None:
        """Gives the queue to this thread alone. Outside a batch, what it records is submitted."""
        self._check_alive()
        with self._lock:
            try:
                self.heap.collect()
                record(self.queue)
                if not _batches.depth:
                    self.queue.submit()
            except Error as error:
                # Earlier calls may have had commands in a submission that is now gone.
                if isinstance(error, DeviceLostError) or self.queue.broken:
                    self.lost = f"{self.place.device} cannot be used any more: {error}"
                raise

    def allocate(self, nbytes: int) -> Memory:
        self._check_alive()
        return self.heap.allocate(nbytes)

    def _destroy(self, buffer: Buffer) -> None:
        # The block is gone from the heap either way, and the next call raises.
        try:
            self._check_alive()
            self.queue.finish()
            self._allocator.destroy(buffer)
        except Error as error:
            self.lost = self.lost or f"{self.place.device} cannot be used any more: {error}"

    def _stage(self, nbytes: int) -> int:
        """An offset in the staging buffer that no queued command still needs."""
        if self._staging_used + nbytes > _STAGING_BYTES:
            self.queue.finish()
            self._staging_used = 0
        self._staging_used += nbytes
        return self._staging_used - nbytes

    def write(self, memory: Memory, offset: int, data: HostArray) -> None:
        def record(queue: Queue) -> None:
            for done in range(0, data.size, _STAGING_BYTES):
                part = data[done : done + _STAGING_BYTES]
                at, target = self._stage(part.size), memory.block.buffer.handle
                self._staged[at : at + part.size] = part
                queue.copy(
                    self._staging.handle, at, target, memory.offset + offset + done, part.size
                )

        self.with_queue(record)

    def read(self, memory: Memory, offset: int, into: HostArray) -> None:
        def record(queue: Queue) -> None:
            for done in range(0, into.size, _STAGING_BYTES):
                part = into[done : done + _STAGING_BYTES]
                at, source = self._stage(part.size), memory.block.buffer.handle
                queue.copy(
                    source, memory.offset + offset + done, self._staging.handle, at, part.size
                )
                queue.show_to_host()
                queue.finish()
                part[...] = self._staged[at : at + part.size]
                self._staging_used = 0

        self.with_queue(record)

    def launch(self, launches: Sequence[Launch]) -> None:
        def record(queue: Queue) -> None:
            for launch in launches:
                queue.dispatch(launch)

        if _batches.captured is None:
            self.with_queue(record)
        else:
            _batches.captured += launches

    def recorded(self, work: Callable[[], None]) -> Callable[[], None]:
        """The launches that `work` would make, in command buffers that can be submitted again."""
        launches: list[Launch] = []
        secondaries: list[Any] = []
        try:
            _batches.captured = launches
            work()
        finally:
            _batches.captured = None
        self.with_queue(lambda queue: secondaries.extend(queue.record_secondary(launches)))

        # The launches hold their memory, so they must live as long as the commands.
        def replay(launches: object = launches) -> None:
            self.with_queue(lambda queue: queue.replay(secondaries))

        weakref.finalize(replay, self.queue.reusable.extend, secondaries)
        return replay

    def _close(self) -> None:
        """A driver whose threads are still working may crash as the process unloads it."""
        with contextlib.suppress(Error):
            self.with_queue(Queue.finish)
        self.lost = "the process is ending"
