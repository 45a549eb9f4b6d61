"""The window that a part of an operand takes."""

from collections.abc import Sequence

from samebits.backend import Array, Field
from samebits.formats.layout import ceil_div
from samebits_vulkan.kernel import Window
from samebits_vulkan.runtime import Capabilities

VECTOR_BYTES = 16


def _ends(*parts: tuple[range, int]) -> tuple[int, int]:
    """The first index and the one past the last, for a range and a stride on each axis."""
    first = sum(part.start * stride for part, stride in parts)
    if not all(part for part, _ in parts):
        return first, first
    return first, sum(part[-1] * stride for part, stride in parts) + 1


def of_bytes(array: Array, start: int, stop: int) -> Window:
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
