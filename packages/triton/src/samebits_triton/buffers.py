"""The extents of the prepared layout and of the workspaces.

A weight summed by blocks is prepared as one buffer per field of its format:

    tile.code    [slabs, N, 32] bytes. A slab is 32 8-bit codes of each row, or 64 4-bit codes:
                 byte j holds column j in its low nibble and column j + 32 in its high one.
                 Either nibble of a slab is then one operand of an int8 dot, with no shuffling.
    tile.<field> [values per row, N] in the field's own dtype, so that a tile's scales are adjacent.
                 Where blocks cross rows there is one row of all the values.

A weight summed by whole rows is already an operand of a dot, and is used as it is stored.
"""

from collections.abc import Mapping

from samebits import spec
from samebits.backend import Extent, Layout, Task
from samebits.formats import geometry
from samebits.formats.layout import ceil_div
from samebits_triton import tuning

SLAB_BYTES = 32


def slab_elems(code_bits: int) -> int:
    return 2 * SLAB_BYTES if code_bits <= 4 else SLAB_BYTES


def tiles(layout: Layout) -> dict[str, Extent]:
    """By the name of the field."""
    n, k = layout.shape
    rows = 1 if layout.blocks_cross_rows else n
    extents = {}
    for name, field in layout.encoding.repacked_fields.items():
        if name == "code":
            extents[name] = Extent((ceil_div(k, slab_elems(field.bits)), n, SLAB_BYTES), "uint8")
        else:
            values = layout.lines * layout.line_values(name)
            extents[name] = Extent((values // max(rows, 1), rows), field.dtype)
    return extents


def sum_levels(layout: Layout) -> list[int]:
    return geometry.sum_levels(layout.line_elems, tuning.CENTER_TILE_ELEMS)


def staged_shape(task: Task, tile: tuning.MatmulTile) -> tuple[int, int]:
    """Of x's staged factors: the blocks of a row, by the tokens in whole tiles."""
    assert task.activation is not None
    tokens = ceil_div(task.activation.matrix[0], tile.tokens) * tile.tokens
    return task.activation.line_blocks, tokens


def _matmul_workspace(task: Task, tile: tuning.MatmulTile) -> dict[str, Extent]:
    assert task.activation is not None
    encoding, outputs = task.layout.encoding, (task.activation.matrix[0], task.layout.shape[0])
    if encoding.product.sum != "blocks":
        splits = tuning.WHOLE_ROW_SPLITS
        return {"partials": Extent((splits, *outputs), "int32")} if tile.split else {}
    if tile.split:
        return {"partials": Extent((spec.load().matmul.slices, *outputs), "float32")}
    if tile.folded:
        return {}
    factors = ("scale", "sum") if "minimum" in encoding.fields else ("scale",)
    return {f"staged.{name}": Extent(staged_shape(task, tile), "float32") for name in factors}


def private(task: Task, forced_tile: str | None) -> Mapping[str, Extent]:
    layout, encoding = task.layout, task.layout.encoding
    if task.op == "quantize" and encoding.format.blocks.size == "tensor":
        return {"partial_amax": Extent((tuning.TENSOR_AMAX_PROGRAMS,), "float32")}
    if task.op == "center":
        return geometry.sum_workspace(sum_levels(layout))
    if task.op == "prepare" and encoding.product.sum == "blocks":
        return {f"tile.{name}": extent for name, extent in tiles(layout).items()}
    if task.op == "unprepare" and "group" in encoding.fields:
        return {"positions": Extent((layout.shape[1],), "int32")}
    if task.op == "matmul":
        return _matmul_workspace(task, tuning.matmul_tile(task, forced_tile))
    return {}
