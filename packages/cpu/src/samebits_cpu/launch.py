"""What a planner gives: calls of kernels, with their arguments and the size of their work."""

from collections.abc import Sequence
from typing import NamedTuple

from samebits import arrays, spec
from samebits.arrays import Array
from samebits.backend import Buffers, Layout
from samebits.formats.layout import ceil_div
from samebits_cpu.preamble import DTYPES, Source

# The work for which another thread is worth its cache misses.
_LEAST_THREAD_NS = 2_000
# A thread's share is several tasks, in case it is slower than the others, while each has this much.
_LEAST_TASK_NS, _TASKS_PER_THREAD = 30_000, 8


class Launch(NamedTuple):
    source: Source
    kernel: str
    arguments: Sequence[int | float]
    """The members of the kernel's struct. A `LateAddress` is a pointer, and a float a double."""
    items: int
    item_ns: float
    """Roughly what one item takes."""
    together: int = 1
    """A task has a multiple of this many items."""


class Cpu(NamedTuple):
    """What a call may use."""

    isa: str
    threads: int
    always_divides: bool = False
    """For conformance, whose calls are too small to be worth a second thread."""

    def divide(self, launch: Launch) -> tuple[int, int]:
        """The items of a task, and the threads that take tasks."""
        work = launch.items * launch.item_ns
        useful = self.threads if self.always_divides else work // _LEAST_THREAD_NS
        threads = min(self.threads, useful)
        if threads < 2:
            return launch.items, 1
        each = min(max(work / threads // _LEAST_TASK_NS, 1), _TASKS_PER_THREAD)
        groups = ceil_div(launch.items, launch.together * int(threads * each))
        return groups * launch.together, int(threads)


def pointer(array: Array | None) -> int:
    return 0 if array is None else arrays.address(array)


def floats(array: Array | None) -> tuple[int, int]:
    """The Floats of floats.h."""
    return pointer(array), 0 if array is None else DTYPES[arrays.dtype(array)]


def tensor(layout: Layout, buffers: Buffers) -> list[int]:
    """The Tensor of fields.h."""
    fields = layout.encoding.fields
    planes = (
        buffers.get(fields[name].plane) if name in fields else None for name in spec.FIELD_NAMES
    )
    sub_blocks = layout.line_values("sub_scale" if "sub_scale" in fields else "scale")
    return [
        *map(pointer, planes),
        *(layout.line_elems, layout.line_values("code")),
        *(layout.encoding.sub_block_elems or layout.block_elems, sub_blocks),
        *(layout.matrix_rows, layout.matrix_scale_rows),
    ]
