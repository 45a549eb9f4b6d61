"""Cuts work into launches that each fit a device's bindings, its grid and its watchdog."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from samebits import UnsupportedError
from samebits.formats.layout import ceil_div
from samebits_vulkan.capabilities import Capabilities
from samebits_vulkan.kernel import Launch

_Box = tuple[range, ...]


class Axis(NamedTuple):
    size: int
    granule: int = 1
    """Cuts fall on multiples of this."""


def split(plan: Callable[..., Launch], device: Capabilities, *axes: Axis) -> list[Launch]:
    """`plan` takes a range on each axis, and gives the launch for that part of the work.

    A part that is too large is halved, on whichever axis helps most. So a transposed input, whose
    window shrinks with fewer columns, and its output, which needs fewer rows, both come to fit.
    """

    def excess(launch: Launch) -> float:
        shares = [window.nbytes / device.window_bytes for window in launch.windows.values()]
        shares += [launch.groups / device.groups, launch.work / device.work]
        return sum(max(share - 1, 0) for share in shares)

    def halves(box: _Box) -> Iterator[tuple[_Box, _Box]]:
        for index, (part, axis) in enumerate(zip(box, axes, strict=True)):
            if len(part) > axis.granule:
                cut = ceil_div(len(part), 2 * axis.granule) * axis.granule
                before, after = box[:index], box[index + 1 :]
                yield (*before, part[:cut], *after), (*before, part[cut:], *after)

    # Not a recursive closure, whose cycle would keep the operands alive until a collection.
    launches, boxes = [], [tuple(range(axis.size) for axis in axes)]
    while boxes:
        box = boxes.pop()
        launch = plan(*box)
        if not excess(launch):
            launches += [launch] * (launch.groups > 0)
        elif best := min(halves(box), key=lambda pair: excess(plan(*pair[0])), default=None):
            boxes += reversed(best)
        else:
            name, window = max(launch.windows.items(), key=lambda item: item[1].nbytes)
            raise UnsupportedError(
                f"the smallest part of this call spans {window.nbytes} bytes of its {name}, and "
                f"the device can bind {device.window_bytes}"
            )
    return launches
