"""Memory and dispatches through a `kp.Manager`.

Kompute binds and transfers whole tensors, and fixes an algorithm's tensors when it builds the
pipeline. So arrays are parts of a few large tensors, which lets algorithms be used again, and a
shader moves data between those and small staging tensors.
"""

import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from samebits import DeviceLostError, OutOfMemoryError
from samebits.arrays import HostArray
from samebits.backend import Place
from samebits_vulkan import mapping
from samebits_vulkan.capabilities import Capabilities
from samebits_vulkan.heap import Heap, Memory
from samebits_vulkan.kernel import PUSH_WORDS, Launch, Window
from samebits_vulkan.runtime import Runtime

_STAGING_BYTES = (1 << 16, 1 << 20, 1 << 24)
_numbers = itertools.count()


class _Recent:
    """The objects that were used last, by a key that starts with the tensors they bind."""

    _MOST = 1024

    def __init__(self) -> None:
        self.by_key: dict[tuple[Any, ...], Any] = {}

    def get(self, key: tuple[Any, ...], make: Callable[[], Any]) -> Any:
        self.by_key[key] = found = self.by_key.pop(key) if key in self.by_key else make()
        if len(self.by_key) > self._MOST:
            del self.by_key[next(iter(self.by_key))]
        return found

    def forget(self, tensor: Any) -> None:
        for key in [key for key in self.by_key if any(each is tensor for each in key[0])]:
            del self.by_key[key]


class KomputeRuntime(Runtime):
    def __init__(self, kp: Any, manager: Any, capabilities: Capabilities, heap_bytes: int) -> None:
        featureless = capabilities._replace(dot_product=False, matrices=None)
        super().__init__(Place("vulkan", f"kompute:{next(_numbers)}"), featureless)
        self._kp, self._manager = kp, manager
        # It is never run, and only tells whether the Manager has been destroyed.
        self._witness = manager.sequence()
        self._heap_bytes, self._lock = heap_bytes, threading.Lock()
        self.heap = Heap(self._create, self._forget, self._lock, heap_bytes)
        self._algorithms, self._sequences = _Recent(), _Recent()
        self._staging = functools.cache(self._new_staging)
        self._transferring = threading.Lock()

    def _check_alive(self, *tensors: Any) -> None:
        self._check_process()
        # A storage tensor's is_init is always false, but any destroyed one has size 0.
        if not self._witness.is_init() or not all(tensor.size() for tensor in tensors):
            raise DeviceLostError(f"the Manager or a tensor of {self.place.device} was destroyed")

    def _tensor(self, nbytes: int, kind: Any) -> Any:
        self._check_alive()
        # Kompute does not look at whether an allocation failed, and would crash on its first use.
        if self.heap.reserved_bytes + nbytes > self._heap_bytes:
            raise OutOfMemoryError(f"{self.place.device} has no room for {nbytes} more bytes")
        return self._manager.tensor_t(np.zeros(nbytes // 4, np.uint32), kind)

    def _create(self, nbytes: int) -> Any:
        """What no binding could hold stays on the host, and visits the device window by window."""
        if nbytes <= self.capabilities.binding_bytes:
            return self._tensor(nbytes, self._kp.TensorTypes.storage)
        try:
            return np.empty(nbytes, np.uint8)
        except MemoryError:
            raise OutOfMemoryError(f"the host cannot allocate {nbytes} bytes") from None

    def _forget(self, tensor: Any) -> None:
        """A tensor is freed with the last algorithm that binds it."""
        self._sequences.forget(tensor)
        self._algorithms.forget(tensor)

    def allocate(self, nbytes: int) -> Memory:
        return self.heap.allocate(nbytes)

    def _new_staging(self, nbytes: int) -> Memory:
        return self.heap.adopt(self._tensor(nbytes, self._kp.TensorTypes.device), nbytes)

    def _transfer(self, memory: Memory, offset: int, host: HostArray, to_device: bool) -> None:
        if isinstance(memory.block.buffer, np.ndarray):
            held = memory.block.buffer[offset : offset + host.size]
            np.copyto(*((held, host) if to_device else (host, held)))
            return
        for done in range(0, host.size, _STAGING_BYTES[-1]):
            part = host[done : done + _STAGING_BYTES[-1]]
            with self._transferring:
                staging = self._staging(next(size for size in _STAGING_BYTES if size >= part.size))
                tensor, near = staging.block.buffer, Window(staging, 0, part.size)
                far = Window(memory, offset + done, offset + done + part.size)
                self._check_alive(tensor)
                staged = tensor.data().view(np.uint8)[: part.size]
                if to_device:
                    staged[...] = part
                    (launch,) = mapping.copy_bytes(near, far, self.capabilities)
                    self._dispatch(launch, uploads=True)
                else:
                    (launch,) = mapping.copy_bytes(far, near, self.capabilities)
                    self._dispatch(launch, downloads=True)
                    part[...] = staged

    def write(self, memory: Memory, offset: int, data: HostArray) -> None:
        self._transfer(memory, offset, data, to_device=True)

    def read(self, memory: Memory, offset: int, into: HostArray) -> None:
        self._transfer(memory, offset, into, to_device=False)

    def launch(self, launches: Sequence[Launch]) -> None:
        for launch in launches:
            held = {
                name: (window.memory.block.buffer[window.start : window.stop], window.start % 16)
                for name, window in launch.windows.items()
                if isinstance(window.memory.block.buffer, np.ndarray)
            }
            # Fields that share a plane share a window, and must write to the same staging copy.
            staged: dict[Window, Window] = {}
            for name, (data, skew) in held.items():
                if launch.windows[name] not in staged:
                    staging = Window(self.allocate(skew + data.size), skew, skew + data.size)
                    self.write(staging.memory, skew, data)
                    staged[launch.windows[name]] = staging
            bound = {name: staged.get(window, window) for name, window in launch.windows.items()}
            self._dispatch(launch._replace(windows=bound))
            for name in held.keys() & launch.kernel.shader.outputs:
                self.read(bound[name].memory, bound[name].start, held[name][0])

    def _dispatch(self, launch: Launch, uploads: bool = False, downloads: bool = False) -> None:
        """One submission, since Kompute's Python has no barrier between two dispatches.

        A transfer's staging tensor is synced before it, as its first, or after it, as its last.
        """
        bound, kernel, kp = launch.bound(), launch.kernel, self._kp
        tensors = tuple(window.memory.block.buffer for window in bound)
        words = tuple(launch.push_words([window.memory.offset + window.start for window in bound]))

        def algorithm() -> Any:
            constants = np.array(kernel.constants, np.uint32), np.zeros(PUSH_WORDS, np.uint32)
            code, grid = kernel.shader.binary(), (launch.groups, 1, 1)
            return self._manager.algorithm(list(tensors), code, grid, *constants)

        # A sequence can run many times, but its command pool does not allow recording it again.
        def sequence() -> Any:
            built = self._algorithms.get((tensors, kernel, launch.groups), algorithm)
            recorded = self._manager.sequence()
            if uploads:
                recorded.record(kp.OpTensorSyncDevice([tensors[0]]))
            recorded.record(kp.OpAlgoDispatch(built, np.array(words, np.uint32)))
            return recorded.record(kp.OpTensorSyncLocal([tensors[-1]])) if downloads else recorded

        with self._lock:
            self._check_alive(*tensors)
            self.heap.collect()
            try:
                self._sequences.get((tensors, kernel, launch.groups, words), sequence).eval()
            except RuntimeError as error:
                raise DeviceLostError(f"Kompute failed on {self.place.device}: {error}") from error
