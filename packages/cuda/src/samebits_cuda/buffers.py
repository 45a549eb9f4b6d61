"""The extents of the prepared layout, which kernels/tiles.cuh describes, and of the workspaces."""

import functools
from collections.abc import Mapping

from samebits import geometry
from samebits.backend import Encoding, Extent, Layout, Task
from samebits.layout import ceil_div
from samebits_cuda import tuning

TILE_ROWS = 16
SLAB_ELEMS = 64


def has_tiled_fields(layout: Layout) -> bool:
    """Scales of whole rows, and of blocks that cross rows, stay in their stored order."""
    return layout.encoding.block_elems is not None and not layout.blocks_cross_rows


def slab_bytes(encoding: Encoding) -> int:
    """Of one tile's codes."""
    return TILE_ROWS * SLAB_ELEMS // (2 if encoding.fields["code"].bits <= 4 else 1)


def step_elems(encoding: Encoding) -> int:
    """The matmul's step along K."""
    return max(encoding.activation.block_elems or 0, SLAB_ELEMS)


@functools.cache
def step_bytes(encoding: Encoding) -> int:
    """Of one tile's codes and other fields in one step."""
    total = step_elems(encoding) // SLAB_ELEMS * slab_bytes(encoding)
    for field in encoding.repacked_fields.values():
        if field.elems is not None and field.elems > 1:
            total += Extent((TILE_ROWS, ceil_div(SLAB_ELEMS, field.elems)), field.dtype).nbytes
    return total


def tiles(layout: Layout) -> dict[str, Extent]:
    """By the name of the field."""
    n, k = layout.shape
    tile_count, extents = ceil_div(n, TILE_ROWS), {}
    for name, field in layout.encoding.repacked_fields.items():
        shape: tuple[int, ...]
        if name == "code":
            shape = (ceil_div(k, SLAB_ELEMS), tile_count, slab_bytes(layout.encoding))
        elif field.elems is not None and has_tiled_fields(layout):
            span = max(field.elems, SLAB_ELEMS)
            shape = (ceil_div(k, span), tile_count, TILE_ROWS * span // field.elems)
        else:
            shape = (layout.lines * layout.line_values(name),)
        extents[name] = Extent(shape, "uint8" if name == "code" else field.dtype)
    return extents


def sum_levels(layout: Layout) -> list[int]:
    return geometry.sum_levels(layout.line_elems, tuning.THREADS * tuning.SUM_RUN)


def private(task: Task) -> Mapping[str, Extent]:
    layout = task.layout
    if task.op == "quantize" and layout.encoding.format.blocks.size == "tensor":
        return {"partial_amax": Extent((tuning.TENSOR_AMAX_BLOCKS,), "float32")}
    if task.op == "center":
        return geometry.sum_workspace(sum_levels(layout))
    if task.op == "prepare":
        return {f"tile.{name}": extent for name, extent in tiles(layout).items()}
    if task.op == "unprepare" and "group" in layout.encoding.fields:
        return {"positions": Extent((layout.shape[1],), "int32")}
    return {}
