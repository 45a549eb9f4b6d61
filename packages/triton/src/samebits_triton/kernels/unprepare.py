"""unprepare: the prepared layout back to a weight's planes (prepare.reversible).

Fields share bytes, so each stored byte gathers all its bits and is written once.
"""

import math

import triton
import triton.language as tl

from samebits.backend import Extent, Request, Workspace
from samebits.backend.collected import plans
from samebits_triton import prepared, static
from samebits_triton.kernels import fields
from samebits_triton.kernels.prepare import K_TILE_BYTES
from samebits_triton.kernels.tiles import launch_over, tile_index
from samebits_triton.launch import Launch


@triton.jit(do_not_specialize=["k"])
def invert_columns(
    columns: tl.tensor, positions: tl.tensor, k: tl.tensor, TILE: tl.constexpr
) -> None:
    position = tile_index(TILE)
    column = tl.load(columns + position, position < k, fields.FILL)
    tl.store(positions + column, position.to(tl.int32), position < k)


@triton.jit
def _prepared_bits(
    tile: tl.tensor,
    index: tl.tensor,
    mask: tl.tensor,
    positions: tl.tensor,
    sizes: tl.tuple,
    FIELD: tl.constexpr,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    """The bits of a field's value `index`, which counts as in the planes."""
    n, k, codes_per_row, field_rows, row_elems = sizes
    if FIELD.elems == 1:
        # The nibble that pads an odd count follows the last row, as its column K.
        row = tl.minimum(index // codes_per_row, n - 1)
        column = index - row * codes_per_row
        if positions is not None:
            moved = tl.load(positions + column, mask & (column < k), fields.FILL)
            column = tl.where(column < k, moved, column)
        byte = (column // FORMAT.k_tile_elems * n + row) * K_TILE_BYTES + column % K_TILE_BYTES
        nibble = (column % FORMAT.k_tile_elems // K_TILE_BYTES).to(tl.int32)
        return tl.load(tile + byte, mask, fields.FILL).to(tl.int32) >> (4 * nibble)
    else:
        row_values = tl.cdiv(row_elems, FIELD.elems)
        transposed = index % row_values * field_rows + index // row_values
        return fields.as_bits(tl.load(tile + transposed, mask, fields.FILL))


@triton.jit
def _piece_bits(
    tile: tl.tensor,
    byte: tl.tensor,
    in_plane: tl.tensor,
    positions: tl.tensor,
    sizes: tl.tuple,
    PIECE: tl.constexpr,
    FIELD: tl.constexpr,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    """What one piece puts in each byte of a plane of records."""
    offset = (byte % FIELD.record_bytes).to(tl.int32) - PIECE.byte
    in_piece = in_plane & (offset >= 0) & (offset < PIECE.nbytes)
    first = byte // FIELD.record_bytes * FIELD.record_values
    packed = tl.zeros(byte.shape, tl.int32)
    for lane in tl.static_range(len(PIECE.lanes)):
        position, shift = fields.piece_slots(offset, lane, PIECE)
        bits = _prepared_bits(tile, first + position, in_piece, positions, sizes, FIELD, FORMAT)
        bits = (bits >> shift) & ((1 << (PIECE.bits // PIECE.width)) - 1)
        packed |= tl.where(in_piece, bits, 0) << PIECE.lanes[lane]
    return packed


@triton.jit(do_not_specialize=["count", "n", "k", "codes_per_row", "field_rows", "row_elems"])
def unprepare_plane(
    plane: tl.tensor,
    field_tiles: tl.tuple,
    positions: tl.tensor,
    count: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    codes_per_row: tl.tensor,
    field_rows: tl.tensor,
    row_elems: tl.tensor,
    PLANE: tl.constexpr,
    FORMAT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """`field_tiles` are the prepared buffers of the plane's fields, PLANE.fields."""
    index = tile_index(TILE)
    in_plane = index < count
    sizes = (n, k, codes_per_row, field_rows, row_elems)
    bits = tl.zeros(index.shape, tl.int32)
    for f in tl.static_range(len(PLANE.fields)):
        if len(PLANE.fields[f].pieces) == 0:
            bits = _prepared_bits(
                field_tiles[f], index, in_plane, positions, sizes, PLANE.fields[f], FORMAT
            )
        for p in tl.static_range(len(PLANE.fields[f].pieces)):
            bits |= _piece_bits(
                field_tiles[f],
                index,
                in_plane,
                positions,
                sizes,
                PLANE.fields[f].pieces[p],
                PLANE.fields[f],
                FORMAT,
            )
    tl.store(plane + index, fields.from_bits(bits, plane.dtype.element_ty), in_plane)


@plans("unprepare")
def plan(request: Request, work: Workspace, launch: Launch) -> None:
    buffers = request.buffers
    layout, encoding = request.layout, request.layout.encoding
    (n, k), positions = layout.shape, None
    if "group" in encoding.fields and k:
        (positions,) = work.take({"positions": Extent((k,), "int32")}).values()
        launch_over(launch, invert_columns, k, buffers["columns"], positions, k)
    field_rows, row_elems = (1, n * k) if layout.blocks_cross_rows else (n, k)
    for plane, extent in layout.planes.items():
        names = tuple(f for f in prepared.tiles(layout) if encoding.fields[f].plane == plane)
        count = math.prod(extent.shape)
        if names and count:
            launch_over(
                launch,
                unprepare_plane,
                count,
                buffers[plane],
                tuple(buffers[f"tile.{name}"] for name in names),
                positions,
                *(count, n, k, layout.row_codes, field_rows, row_elems),
                PLANE=static.plane_of(encoding, names),
                FORMAT=static.format_of(encoding),
            )
