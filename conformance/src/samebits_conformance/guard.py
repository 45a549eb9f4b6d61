"""Puts every buffer between sentinels (memory.extent).

The sentinels are also poison, and so is a buffer's own initial content. A stray store changes a
sentinel; a stray load, or an element left unwritten, changes the result. Two poisons are used in
turn, since a maximum may skip a NaN and a stray byte may equal one sentinel.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from samebits import arrays
from samebits.arrays import Array, Extent, HostArray, dtypes, striding
from samebits.backend import Backend, Buffers, Device, Place, Plan, Request, adapters, registry
from samebits.backend.plans import Table
from samebits.backend.request import FOLDED_PRODUCTS, FUSED_PRODUCTS, PRODUCTS
from samebits.formats.layout import ceil_div
from samebits_conformance.source import as_bits
from samebits_conformance.views import VIEWS

POISONS = (0xFF, 0x7B)
"""Repeated as the bytes of any float, these are NaN and a large finite value."""

GUARD_BYTES = 16384
_LARGEST_UPLOAD_ELEMS = 1 << 24


@dataclass
class _Watch:
    """A stretch of device memory, and what it must still hold at the end."""

    label: str
    memory: Array
    content: HostArray
    around: int | None = None
    """For sentinels, the address of their buffer."""


class _WatchedTable(Table):
    """Wraps another backend's table, so that each plan first shows its buffers to `watch`."""

    def __init__(self, inner: Table, watch: Callable[[str, Buffers, Buffers], None]) -> None:
        self._inner, self._watch, self._backend = inner, watch, inner._backend

    def takes(self, request: Request) -> bool:
        return self._inner.takes(request)

    def plan(self, request: Request, inputs: Buffers, outputs: Buffers) -> Plan | None:
        if (plan := self._inner.plan(request, inputs, outputs)) is None:
            return None
        read = tuple(inputs)

        def run(buffers: Buffers) -> None:
            self._watch(request.op, {name: buffers[name] for name in read}, buffers)
            plan.run(buffers)

        return dataclasses.replace(plan, run=run)


class GuardedBackend(Backend):
    """`inner`, with `alloc` wrapped.

    With no `guard_bytes`, each buffer is an allocation of its exact size, and watching is
    left to a memory checker.
    """

    def __init__(self, inner: Backend, poison: int, guard_bytes: int = GUARD_BYTES) -> None:
        self.name, self.api_version, self.frameworks = inner.name, 2, inner.frameworks
        self._samebits_table = _WatchedTable(adapters.table_of(inner), self._before_launch)
        self.launches = 0
        self.inner = inner
        self._poison = poison
        self._guard_bytes = guard_bytes
        self._watches: list[_Watch] = []
        self._labels: dict[int, str] = {}

    def probe(self) -> Sequence[Device]:
        return registry.devices(self.inner)

    def upload(self, host: HostArray, into: Array) -> None:
        self.inner.upload(host, into)

    def download(self, array: Array) -> HostArray:
        return self.inner.download(array)

    def _before_launch(self, op: str, inputs: Buffers, buffers: Buffers) -> None:
        """A matmul's inputs include buffers that only the backend has seen, so watch them too."""
        self.launches += 1
        for name, buffer in buffers.items():
            self._labels.setdefault(arrays.address(buffer), f"{name} of {op}")
        watched = op in (*PRODUCTS, *FOLDED_PRODUCTS, *FUSED_PRODUCTS) and self._guard_bytes
        for name, buffer in inputs.items() if watched else ():
            if math.prod(buffer.shape) <= _LARGEST_UPLOAD_ELEMS:
                content = self.download(buffer).copy()
                self._watches.append(_Watch(f"the input {name}", buffer, content))

    def alloc(self, extent: Extent, place: Place) -> Array:
        count, itemsize = math.prod(extent.shape), dtypes.numpy_dtype(extent.dtype).itemsize
        guard = self._guard_bytes // itemsize
        if not guard:
            return self.inner.alloc(extent, place)
        memory = self.inner.alloc(Extent((count + 2 * guard,), extent.dtype), place)
        self.fill(memory, self._poisoned(1, extent.dtype))
        buffer = arrays.view(memory, extent.shape, striding.dense_strides(extent.shape), guard)
        for side, start in (("before", 0), ("after", guard + count)):
            sentinels = arrays.view(memory, (guard,), (1,), start)
            content, address = self._poisoned(guard, extent.dtype), arrays.address(buffer)
            self._watches.append(_Watch(f"the sentinels {side}", sentinels, content, address))
        return buffer

    def _poisoned(self, count: int, dtype: str) -> HostArray:
        element = dtypes.numpy_dtype(dtype)
        return np.full(count * element.itemsize, self._poison, np.uint8).view(element)

    def fill(self, dense: Array, period: HostArray) -> None:
        """Fills a dense array with `period` over and over, without a host array of its size."""
        count, period = math.prod(dense.shape), period.ravel()
        if not count:
            return
        chunk_elems = min(count, max(_LARGEST_UPLOAD_ELEMS // period.size, 1) * period.size)
        chunk = np.tile(period, ceil_div(chunk_elems, period.size))[:chunk_elems]
        first = arrays.view(dense, (chunk_elems,), (1,))
        self.upload(chunk, first)
        for start in range(chunk_elems, count, chunk_elems):
            size = (min(chunk_elems, count - start),)
            arrays.copy(arrays.view(first, size, (1,)), arrays.view(dense, size, (1,), start))

    def place_input(self, name: str, values: HostArray, view: str, place: Place) -> Array:
        """`values` on the device, laid out as `view`, with poison in every gap."""
        steps, offset = layout = VIEWS[view](values.shape)
        content = self._poisoned(layout.span(values.shape), arrays.dtype(values))
        arrays.copy(values, arrays.view(content, values.shape, steps, offset))
        memory = self.alloc(arrays.extent(content), place)
        self.upload(content, memory)
        if self._guard_bytes:
            self._watches.append(_Watch(f"the input {name}", memory, content))
        return arrays.view(memory, values.shape, steps, offset)

    def place_output(self, extent: Extent, view: str, place: Place) -> tuple[Array, Array]:
        """A poisoned array laid out as `view`, and all the memory that it spans."""
        steps, offset = layout = VIEWS[view](extent.shape)
        memory = self.alloc(Extent((layout.span(extent.shape),), extent.dtype), place)
        if not self._guard_bytes:
            self.fill(memory, self._poisoned(1, extent.dtype))
        return arrays.view(memory, extent.shape, steps, offset), memory

    def read_output(self, name: str, extent: Extent, view: str, memory: Array) -> HostArray:
        """The content of an array from `place_output`. Its gaps are watched from here on."""
        steps, offset = VIEWS[view](extent.shape)
        content = self.download(memory)
        values = arrays.view(content, extent.shape, steps, offset).copy()
        untouched = self._poisoned(content.size, extent.dtype)
        arrays.copy(values, arrays.view(untouched, extent.shape, steps, offset))
        self._watches.append(_Watch(f"the gaps of {name}", memory, untouched))
        return values

    def damage(self) -> str | None:
        """What was overwritten, if anything."""
        for watch in self._watches:
            changed = np.flatnonzero(as_bits(self.download(watch.memory)) != as_bits(watch.content))
            if changed.size:
                label = watch.label
                if watch.around is not None:
                    label += " " + self._labels.get(watch.around, "a buffer")
                return f"{changed.size} elements of {label} were overwritten, first at {changed[0]}"
        return None

    def release(self) -> None:
        """Lets go of the watched buffers, which may be gigabytes."""
        self._watches.clear()
