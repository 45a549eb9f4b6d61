"""prepare: a weight's planes to the layout that samebits_triton.buffers describes."""

import math
from typing import Any

import triton
import triton.language as tl

from samebits.backend import Buffers, Task
from samebits.formats.layout import ceil_div
from samebits_triton import buffers, static, tuning
from samebits_triton.kernels import fields
from samebits_triton.launch import Launch

SLAB_BYTES = tl.constexpr(buffers.SLAB_BYTES)


@triton.jit
def tile_index(TILE: tl.constexpr) -> tl.tensor:
    return tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)


@triton.jit(do_not_specialize=["n", "k", "row_codes", "code_count", "byte_count"])
def prepare_codes(
    plane: tl.tensor,
    columns: tl.tensor,
    slabs: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    row_codes: tl.tensor,
    code_count: tl.tensor,
    byte_count: tl.tensor,
    FORMAT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Columns past K take whatever follows the row, which keeps a padding nibble for unprepare.

    They never reach a product, since x is masked there.
    """
    byte = tile_index(TILE)
    in_slabs = byte < byte_count
    slab, row = byte // SLAB_BYTES // n, byte // SLAB_BYTES % n
    packed = tl.zeros((TILE,), tl.int32)
    for nibble in tl.static_range(FORMAT.slab_elems // SLAB_BYTES):
        column = slab * FORMAT.slab_elems + nibble * SLAB_BYTES + byte % SLAB_BYTES
        if columns is not None:
            moved = tl.load(columns + column, in_slabs & (column < k), fields.FILL)
            column = tl.where(column < k, moved, column)
        index = row * row_codes + column
        code = fields.load(plane, index, in_slabs & (index < code_count), FORMAT.code)
        packed |= fields.as_bits(code) << (4 * nibble)
    tl.store(slabs + byte, packed.to(tl.uint8), in_slabs)


@triton.jit(do_not_specialize=["row_values", "rows"])
def prepare_field(
    plane: tl.tensor,
    transposed: tl.tensor,
    row_values: tl.tensor,
    rows: tl.tensor,
    FIELD: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    index = tile_index(TILE)
    position, row = index // rows, index % rows
    in_field = position < row_values
    values = fields.load(plane, row * row_values + position, in_field, FIELD)
    tl.store(transposed + index, values, in_field)


def launch_over(
    launch: Launch, kernel: Any, count: int, *args: Any, light: bool = False, **constants: Any
) -> None:
    """Runs a kernel whose `tile_index` covers `count` items."""
    tile = tuning.LIGHT_TILE_ELEMS if light else tuning.REPACK_TILE_ELEMS
    if launch.interpreted:
        tile = tuning.interpreted_tile_elems(count)
    launch(kernel, ceil_div(count, tile), *args, TILE=tile, **constants)


def run(launch: Launch, task: Task, operands: Buffers) -> None:
    layout, format = task.layout, static.format_of(task.layout.encoding)
    for name, extent in buffers.tiles(layout).items():
        plane, tile = operands[layout.encoding.fields[name].plane], operands[f"tile.{name}"]
        count = math.prod(extent.shape)
        if name == "code":
            sizes = (layout.row_codes, layout.lines * layout.line_values(name), count)
            pointers = (plane, operands.get("columns"), tile)
            launch_over(
                launch, prepare_codes, count, *pointers, *layout.shape, *sizes, FORMAT=format
            )
        else:
            field = getattr(format, name)
            launch_over(launch, prepare_field, count, plane, tile, *extent.shape, FIELD=field)
