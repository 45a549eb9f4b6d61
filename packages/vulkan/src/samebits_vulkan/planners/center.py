"""The launches of center, which glsl/center.comp explains."""

import functools
from collections.abc import Mapping

from samebits.backend import Array, Extent, Layout, Request, Workspace
from samebits.backend.collected import plans
from samebits.formats.geometry import sum_levels
from samebits.formats.layout import ceil_div
from samebits_vulkan import tuning, windows
from samebits_vulkan.capabilities import Capabilities
from samebits_vulkan.kernel import Kernel, Launch
from samebits_vulkan.splitting import Axis, split

_GROUP_ELEMS = tuning.THREADS * tuning.CENTER_RUN_ELEMS


def _sum_counts(layout: Layout) -> list[int]:
    """How many sums each level leaves, but for the last, which leaves the offset."""
    return sum_levels(layout.line_elems, _GROUP_ELEMS)[:-1]


def _workspaces(layout: Layout) -> Mapping[str, Extent]:
    return {
        f"{name}.{level}": Extent((count,), dtype)
        for level, count in enumerate(_sum_counts(layout))
        for name, dtype in (("sums", "float32"), ("counts", "int32"))
    }


@plans("center")
def plan(request: Request, work: Workspace, device: Capabilities) -> list[Launch] | None:
    if request.layout.block_elems > _GROUP_ELEMS:  # An outer block must lie within a workgroup.
        return None
    operands = {**request.buffers, **work.take(_workspaces(request.layout))}
    encoding, last = request.layout.encoding, len(_sum_counts(request.layout))
    scales, offset = operands["scales"], operands["offset"]

    def values(level: int) -> Array:
        return operands[f"sums.{level - 1}"] if level else scales

    def add(level: int, items: range) -> Launch:
        # Even no scales have an offset.
        groups = windows.covering(items, _GROUP_ELEMS) or range(1)
        out = offset if level == last else values(level + 1)
        bound = {
            "values": windows.of_items(values(level), (items, 1)),
            "out": windows.of_items(out, (groups, 1)),
        }
        if level > 0:
            bound["counts"] = windows.of_items(operands[f"counts.{level - 1}"], (items, 1))
        if level < last:
            bound["out_counts"] = windows.of_items(operands[f"counts.{level}"], (groups, 1))
        arguments = {"count": len(items), "is_first": level == 0, "is_last": level == last}
        return Launch(Kernel.of("center", encoding, SUBTRACTS=False), len(groups), bound, arguments)

    def subtract(items: range) -> Launch:
        bound = {
            "values": windows.of_items(scales, (items, 1)),
            "mean": windows.whole(offset),
            "out": windows.of_items(operands["centered"], (items, 1)),
        }
        kernel = Kernel.of("center", encoding, SUBTRACTS=True)
        arguments = dict.fromkeys(kernel.shader.arguments, 0) | {"count": len(items)}
        return Launch(kernel, ceil_div(len(items), _GROUP_ELEMS), bound, arguments)

    launches = []
    for level in range(last + 1):
        axis = Axis(values(level).shape[0], _GROUP_ELEMS)
        launches += split(functools.partial(add, level), device, axis)
    return launches + split(subtract, device, Axis(scales.shape[0], _GROUP_ELEMS))
