"""Records the plans that some calls run, to replay them with no checks and no planning."""

import collections
import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from samebits.arrays import Array, Extent, Place
from samebits.backend import Backend, Buffers, Plan

_active: ContextVar["Recording | None"] = ContextVar("recording", default=None)
current = _active.get


class Recording:
    """The calls must be on one backend, with all their operands on its device already."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.calls: list[tuple[Plan, Buffers]] = []
        self._buffers: dict[tuple[Extent, int, int], Array] = {}
        self._turn = 0
        self._taken: collections.Counter[Extent] = collections.Counter()
        self._replay: Callable[[], None] | None = None

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        """Within it, this thread's calls run as usual, and are recorded."""
        before = _active.set(self)
        try:
            yield
        finally:
            _active.reset(before)

    def alloc(self, extent: Extent, place: Place) -> Array:
        self._taken[extent] += 1
        if (key := (extent, self._taken[extent], self._turn % 2)) not in self._buffers:
            self._buffers[key] = self._backend.alloc(extent, place)
        return self._buffers[key]

    def replay(self) -> None:
        if self._replay is None:
            self._replay = self._backend.record(self.calls)
        self._replay()


def recycle() -> None:
    """Says that only the results since the last such call are still needed.

    Later calls may have the memory of all earlier ones.
    """
    if (recording := current()) is not None:
        recording._taken.clear()
        recording._turn += 1
