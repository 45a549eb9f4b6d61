"""The window that a part of an operand takes."""

from collections.abc import Sequence

from samebits.arrays import ALIGNMENT
from samebits.backend import Array, Buffers, Field, Slot
from samebits.formats.layout import ceil_div
from samebits_vulkan.capabilities import Capabilities
from samebits_vulkan.kernel import Launch, Window

VECTOR_BYTES = 16


def _ends(*parts: tuple[range, int]) -> tuple[int, int]:
    """The first index and the one past the last, for a range and a stride on each axis."""
    first = sum(part.start * stride for part, stride in parts)
    if not all(part for part, _ in parts):
        return first, first
    return first, sum(part[-1] * stride for part, stride in parts) + 1


def of_bytes(array: Array, start: int, stop: int) -> Window:
    if isinstance(array, Slot):
        # Counted from the aligned address at or before the buffer, so that alignment shows.
        return Window(array.address.buffer, array.address + start, array.address + stop)
    window: Window = array._window(start, stop)
    return window


def whole(dense: Array) -> Window:
    return of_bytes(dense, 0, dense.nbytes)


def of_items(array: Array, *parts: tuple[range, int]) -> Window:
    first, stop = _ends(*parts)
    return of_bytes(array, first * array.itemsize, stop * array.itemsize)


def of_field(plane: Array, field: Field, *parts: tuple[range, int]) -> Window:
    """The parts count the field's values, and start at a record."""
    if not field.pieces:
        return of_items(plane, *parts)
    (first, stop), values, size = _ends(*parts), field.record_values, field.record_bytes
    assert first % values == 0
    return of_bytes(plane, first // values * size, ceil_div(stop, values) * size)


def covering(elems: range, per_value: int) -> range:
    """The values that some elements have, at so many elements to each."""
    return range(elems.start // per_value, ceil_div(elems.stop, per_value))


def aligned(device: Capabilities, *windows: Window, pitch_bytes: Sequence[int] = ()) -> bool:
    """The constant ALIGNED of glsl/memory.glsl. A CPU does without, to compile fewer pipelines."""
    sizes = (*pitch_bytes, *(end for window in windows for end in (window.start, window.stop)))
    return not device.is_cpu and all(size % VECTOR_BYTES == 0 for size in sizes)


def placed(launch: Launch, buffers: Buffers) -> Launch:
    """A planned launch, on the memory of one call."""
    bound = {}
    for name, (buffer, start, stop) in launch.windows.items():
        skew = (array := buffers[buffer]).address % ALIGNMENT
        bound[name] = array._window(start - skew, stop - skew)
    return launch._replace(windows=bound)
