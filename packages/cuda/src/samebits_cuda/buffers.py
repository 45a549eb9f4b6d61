"""The buffers that core allocates for this backend: a prepared weight, and the workspaces."""

from collections.abc import Mapping

from samebits.backend import Extent, Layout, Task
from samebits.formats import geometry
from samebits_cuda import sizes, tuning


def sum_levels(layout: Layout) -> list[int]:
    return geometry.sum_levels(layout.line_elems, tuning.THREADS * tuning.SUM_RUN)


def private(task: Task) -> Mapping[str, Extent]:
    layout = task.layout
    if task.op == "quantize" and layout.encoding.format.blocks.size == "tensor":
        return {"partial_amax": Extent((tuning.TENSOR_AMAX_BLOCKS,), "float32")}
    if task.op == "center":
        return geometry.sum_workspace(sum_levels(layout))
    if task.op == "prepare":
        return {f"tile.{name}": extent for name, extent in sizes.tiles(layout).items()}
    if task.op == "unprepare" and "group" in layout.encoding.fields:
        return {"positions": Extent((layout.shape[1],), "int32")}
    return {}
