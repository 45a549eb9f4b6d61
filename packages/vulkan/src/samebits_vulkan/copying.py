"""The launches that copy between arrays."""

import functools
import itertools

from samebits.arrays import striding
from samebits.backend import Array
from samebits.formats.layout import ceil_div
from samebits_vulkan import mapping, tuning, windows
from samebits_vulkan.capabilities import Capabilities
from samebits_vulkan.kernel import Kernel, Launch, Window
from samebits_vulkan.splitting import Axis, split

_NAMES = ("layer", "row", "column")
_WORD_BYTES = 4


def plan(source: Array, into: Array, columns: Array | None, device: Capabilities) -> list[Launch]:
    """For `into[...] = source`, or `source[:, columns]`."""
    if not into.nbytes:
        return []
    if columns is None and striding.is_dense(source) and striding.is_dense(into):
        return mapping.copy_bytes(windows.whole(source), windows.whole(into), device)
    # Each dimension as its size and its two strides. An 8-byte element is two words.
    item = min(into.itemsize, _WORD_BYTES)
    words = into.itemsize // item
    sides = zip(into.shape, source.strides, into.strides, strict=True)
    dimensions = [(size, a * words, b * words) for size, a, b in sides] + [(2, 1, 1)] * (words - 1)
    dimensions = [(1, 0, 0)] * (len(_NAMES) - len(dimensions)) + dimensions
    outer, inner = dimensions[: -len(_NAMES)], dimensions[-len(_NAMES) :]
    pack = _WORD_BYTES // item if inner[-1][2] == 1 else 1
    kernel = Kernel.of("gather", None, BYTES=item, PACK=pack, REORDERS=columns is not None)

    def part(*box: range) -> Launch:
        def window(array: Array, side: int, box: tuple[range, ...]) -> Window:
            first = sum(r.start * d[side] for r, d in zip(box, dimensions, strict=True))
            last = sum(r[-1] * d[side] for r, d in zip(box, dimensions, strict=True))
            return windows.of_bytes(array, first * item, (last + 1) * item)

        read = box if columns is None else (*box[:-1], range(source.shape[-1]))
        bound = {"source": window(source, 1, read), "out": window(into, 2, box)}
        if columns is not None:
            bound["columns"] = windows.of_items(columns, (box[-1], 1))
        arguments: dict[str, int] = {}
        for name, taken, (_, stride, out_stride) in zip(
            _NAMES, box[len(outer) :], inner, strict=True
        ):
            arguments |= {
                f"{name}s": len(taken),
                f"{name}_stride": stride,
                f"out_{name}_stride": out_stride,
            }
        threads = len(box[-3]) * len(box[-2]) * ceil_div(len(box[-1]), pack)
        return Launch(kernel, ceil_div(threads, tuning.THREADS), bound, arguments)

    launches, axes = [], [Axis(size) for size, _, _ in inner]
    for index in itertools.product(*(range(size) for size, _, _ in outer)):
        launches += split(functools.partial(part, *(range(i, i + 1) for i in index)), device, *axes)
    return launches
