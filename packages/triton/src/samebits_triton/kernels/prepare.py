"""prepare: a weight's planes to the layout that samebits_triton.prepared describes."""

import math

import triton
import triton.language as tl

from samebits.backend import Request, Workspace
from samebits.backend.collected import plans
from samebits_triton import prepared, static
from samebits_triton.kernels import fields
from samebits_triton.kernels.tiles import launch_over, tile_index
from samebits_triton.launch import Launch

K_TILE_BYTES = tl.constexpr(prepared.K_TILE_BYTES)


@triton.jit(do_not_specialize=["n", "k", "row_codes", "code_count", "byte_count"])
def prepare_codes(
    plane: tl.tensor,
    columns: tl.tensor,
    k_tiles: tl.tensor,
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
    in_k_tiles = byte < byte_count
    k_tile, row = byte // K_TILE_BYTES // n, byte // K_TILE_BYTES % n
    packed = tl.zeros((TILE,), tl.int32)
    for nibble in tl.static_range(FORMAT.k_tile_elems // K_TILE_BYTES):
        column = k_tile * FORMAT.k_tile_elems + nibble * K_TILE_BYTES + byte % K_TILE_BYTES
        if columns is not None:
            moved = tl.load(columns + column, in_k_tiles & (column < k), fields.FILL)
            column = tl.where(column < k, moved, column)
        index = row * row_codes + column
        code = fields.load(plane, index, in_k_tiles & (index < code_count), FORMAT.code)
        packed |= fields.as_bits(code) << (4 * nibble)
    tl.store(k_tiles + byte, packed.to(tl.uint8), in_k_tiles)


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


@plans("prepare")
def plan(request: Request, work: Workspace, launch: Launch) -> None:
    buffers = request.buffers
    layout, format = request.layout, static.format_of(request.layout.encoding)
    if layout.encoding.product.sum != "blocks":
        return
    for name, extent in prepared.tiles(layout).items():
        plane = buffers[layout.encoding.fields[name].plane]
        (tile,) = work.keep({f"tile.{name}": extent}).values()
        count = math.prod(extent.shape)
        if name == "code":
            sizes = (layout.row_codes, layout.lines * layout.line_values(name), count)
            pointers = (plane, buffers.get("columns"), tile)
            launch_over(
                launch, prepare_codes, count, *pointers, *layout.shape, *sizes, FORMAT=format
            )
        else:
            field = getattr(format, name)
            launch_over(launch, prepare_field, count, plane, tile, *extent.shape, FIELD=field)
