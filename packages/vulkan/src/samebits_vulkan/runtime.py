"""The interface of a runtime: memory on one device, and dispatches on it, in order."""

import abc
import os
from collections.abc import Sequence

import numpy as np

from samebits import DeviceLostError, Error
from samebits.arrays import HostArray
from samebits.backend import Place
from samebits.backend.self_check import Verdict
from samebits_vulkan.capabilities import Capabilities
from samebits_vulkan.heap import Heap, Memory
from samebits_vulkan.kernel import Launch


class DriverError(Error):
    """A Vulkan call failed for a reason other than memory or a lost device."""


class Runtime(abc.ABC):
    """Each command sees the writes of all earlier ones. Any thread may call any method."""

    heap: Heap

    def __init__(self, place: Place, capabilities: Capabilities) -> None:
        self.place, self.capabilities = place, capabilities
        self._process = os.getpid()
        self._constants: dict[bytes, Memory] = {}
        self.verdict = Verdict(place.device)
        self.folded_verdict = Verdict(f"the folded matmul on {place.device}")
        self.attention_verdict = Verdict(f"attention on {place.device}")
        self.notes: list[str] = []

    def drop(self, path: str, fault: str, kind: str = "matmul") -> None:
        self.capabilities = self.capabilities._replace(dropped=self.capabilities.dropped | {path})
        self.notes.append(f"the {path} {kind} is not used, since {fault}")

    def constant(self, content: bytes) -> Memory:
        """Memory that holds `content`, uploaded on first use and kept."""
        if content not in self._constants:
            memory = self.allocate(len(content))
            self.write(memory, 0, np.frombuffer(content, np.uint8))
            self._constants.setdefault(content, memory)
        return self._constants[content]

    def _check_process(self) -> None:
        """A forked child has none of the driver's threads, and would wait for them forever."""
        if self._process != os.getpid():
            raise DeviceLostError(
                f"{self.place.device} was opened before this process was forked; start workers "
                "with multiprocessing's spawn method"
            )

    @abc.abstractmethod
    def allocate(self, nbytes: int) -> Memory:
        """Uninitialized, and aligned to BINDING_ALIGNMENT."""

    @abc.abstractmethod
    def write(self, memory: Memory, offset: int, data: HostArray) -> None:
        """`data` is flat bytes, and may change once this returns."""

    @abc.abstractmethod
    def read(self, memory: Memory, offset: int, into: HostArray) -> None:
        """Waits for all earlier commands."""

    @abc.abstractmethod
    def launch(self, launches: Sequence[Launch]) -> None: ...
