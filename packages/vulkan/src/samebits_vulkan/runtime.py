"""The interface of a runtime: memory on one device, and dispatches on it, in order."""

import abc
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from samebits import DeviceLostError, Error
from samebits.arrays import HostArray
from samebits.backend import Place
from samebits.backend.self_check import Verdict

if TYPE_CHECKING:
    from samebits_vulkan.heap import Memory
    from samebits_vulkan.kernel import Launch

# Shaders count nibbles in 32 bits.
_LARGEST_WINDOW = 2**30
# A binding starts at a multiple of this, the most that Vulkan lets a device ask for.
BINDING_ALIGNMENT = 256
# All that Vulkan guarantees in one dimension.
MOST_GROUPS = 65535

# A system resets a GPU whose submission runs for some seconds. In multiply-adds, these take the
# slowest discrete and integrated GPUs about a third of a second.
MOST_WORK, MOST_INTEGRATED_WORK = 2**38, 2**35


class DriverError(Error):
    """A Vulkan call failed for a reason other than memory or a lost device."""


class MatrixShape(NamedTuple):
    """Of an int8 cooperative product, and the subgroup size that it runs with."""

    rows: int
    tokens: int
    elems: int
    subgroup_size: int
    most_subgroups: int
    """In a workgroup."""


class Capabilities(NamedTuple):
    binding_bytes: int
    shared_bytes: int
    is_cpu: bool
    dot_product: bool = False
    matrices: MatrixShape | None = None
    groups: int = MOST_GROUPS
    work: int = MOST_WORK
    """The most `Launch.work` in one submission."""
    dropped: frozenset[str] = frozenset()
    """The matmul paths that failed the self-check."""

    @property
    def window_bytes(self) -> int:
        """What is left of a binding once both its ends are aligned."""
        return min(self.binding_bytes, _LARGEST_WINDOW) - BINDING_ALIGNMENT - 4


class Runtime(abc.ABC):
    """Each command sees the writes of all earlier ones. Any thread may call any method."""

    def __init__(self, place: Place, capabilities: Capabilities) -> None:
        self.place, self.capabilities = place, capabilities
        self._process = os.getpid()
        self._constants: dict[bytes, Memory] = {}
        self.verdict = Verdict(place.device)
        self.notes: list[str] = []

    def drop(self, path: str, fault: str) -> None:
        self.capabilities = self.capabilities._replace(dropped=self.capabilities.dropped | {path})
        self.notes.append(f"the {path} matmul is not used, since {fault}")

    def constant(self, content: bytes) -> "Memory":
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
    def allocate(self, nbytes: int) -> "Memory":
        """Uninitialized, and aligned to BINDING_ALIGNMENT."""

    @abc.abstractmethod
    def write(self, memory: "Memory", offset: int, data: HostArray) -> None:
        """`data` is flat bytes, and may change once this returns."""

    @abc.abstractmethod
    def read(self, memory: "Memory", offset: int, into: HostArray) -> None:
        """Waits for all earlier commands."""

    @abc.abstractmethod
    def launch(self, launches: Sequence["Launch"]) -> None: ...
