"""The base class of every backend."""

import abc
import contextlib
import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from samebits import arrays
from samebits.arrays import Array, Extent, HostArray, Place
from samebits.backend.plans import KEPT, Buffers, Plan, Planner
from samebits.backend.tasks import BoundMatmul, Cast, Task

API_VERSION = 2


@dataclass(frozen=True)
class Device:
    id: str
    """As in `Place.device`: "cpu", "cuda:0"."""
    name: str
    driver: str = ""
    emulated: bool = False
    """Whether GPU kernels run on the CPU here. Such a device is only used when asked for."""

    @property
    def is_accelerator(self) -> bool:
        return self.id != arrays.HOST and not self.emulated


class Version1:
    """The methods that version 1 has in place of planners. Core calls them if one is overridden."""

    name: str

    def supports(self, task: Task) -> bool:
        """Whether `run` takes this task. Answer False to operations that you do not know."""
        return False

    def run(self, task: Task, inputs: Buffers, outputs: Buffers) -> None:
        """Fills `outputs`, which also holds the task's private buffers, uninitialized."""
        raise NotImplementedError(f"backend {self.name} supports {task.op} but cannot run it")

    def supports_cast(self, cast: Cast) -> bool:
        """Whether `run_cast` takes this cast. Answer False to names that you do not know."""
        return False

    def run_cast(self, cast: Cast, inputs: Buffers, outputs: Buffers) -> None:
        """Fills the one output, `out`."""
        raise NotImplementedError(f"backend {self.name} supports {cast.name} but cannot run it")

    def private_buffers(self, task: Task) -> Mapping[str, Extent]:
        """The workspace of a task or, for prepare, the buffers of the prepared weight."""
        return {}

    def bind_matmul(self, quantize: Task, matmul: Task, inputs: Buffers) -> BoundMatmul | None:
        """Both tasks as one call that costs the host little, or None to have them run in turn.

        `inputs` are the weight, the floats `x` as a matrix, and maybe `bias`. Core keeps the result
        with the weight, and runs it for every x and bias of those shapes and dtypes. These and
        `out` are always dense, aligned to 16 bytes and not empty, and may have more dimensions.
        """
        return None

    def reads_in_place(self, task: Task, x: Array) -> bool:
        """Whether quantize takes this strided `x`. If not, core passes it a dense copy."""
        return True

    def variants(self) -> Mapping[str, "Backend"]:
        """Copies of this backend that each force one matmul path, for conformance to run too."""
        return {}


class Backend(Version1, abc.ABC):
    """Subclass this, and name the class in the entry-point group `samebits.backends`."""

    name: str
    api_version: int
    """The `API_VERSION` that the backend was written for, as a literal."""
    frameworks: tuple[str, ...] = ("numpy",)
    """The array libraries that its plans take. Host operands are uploaded into the first."""
    planners: Mapping[str, Planner] = {}
    """A planner for each operation, by name. Any subset of the spec's operations will do."""
    _forced_paths: Mapping[str, str] = {}
    """By operation, the path that its requests name."""
    _strided_tiles = False
    """Whether it takes a folded matrix that is some rows of another, with gaps between K tiles."""

    @abc.abstractmethod
    def probe(self) -> Sequence[Device]:
        """The devices, the default first. Raises `BackendUnavailableError` if there is none."""

    def paths(self, op: str) -> Sequence[str]:
        """The ways in which the default device can run an operation. Conformance forces each."""
        return ()

    def forcing(self, path: str, *operations: str) -> Self:
        """A copy that takes this path in these operations."""
        forced = copy.copy(self)
        forced._forced_paths = dict.fromkeys(operations, path)
        return forced

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the cached plans, so that a copy makes its own."""
        return {name: value for name, value in vars(self).items() if name != KEPT}

    def notes(self, device: str) -> Sequence[str]:
        """For `samebits doctor`: what a user should know of a device that works."""
        return ()

    def batch(self) -> contextlib.AbstractContextManager[None]:
        """For `samebits.batch`: within it, work may wait to be submitted together."""
        return contextlib.nullcontext()

    def record(self, calls: Sequence[tuple[Plan, Buffers]]) -> Callable[[], None]:
        """Returns a function that runs these plans on these buffers with little host overhead.

        Each has run once already. A plan is one of this backend's, or core's `plans.COPY`. The
        caller keeps the buffers alive.
        """

        def run() -> None:
            for plan, buffers in calls:
                plan.run(buffers)

        return arrays.captured(run, arrays.place(next(iter(calls[0][1].values()))))

    def alloc(self, extent: Extent, place: Place) -> Array:
        """A dense, uninitialized array, aligned to 16 bytes."""
        return arrays.empty(extent.shape, extent.dtype, place)

    def upload(self, host: HostArray, into: Array) -> None:
        """Copies a host array with any strides into a dense array of its shape and dtype."""
        arrays.copy(host, into)

    def download(self, array: Array) -> HostArray:
        """The content of a dense array, once the work queued for it is done."""
        return arrays.to_numpy(array)
