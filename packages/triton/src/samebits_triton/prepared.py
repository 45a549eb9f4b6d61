"""The extents of the prepared layout.

A weight summed by blocks is prepared as one buffer per field of its format:

    tile.code    [K tiles, N, 32] bytes. A K tile is 32 8-bit codes of each row, or 64 4-bit codes:
                 byte j holds column j in its low nibble and column j + 32 in its high one.
                 Either nibble of a K tile is then one operand of an int8 dot, with no shuffling.
    tile.<field> [values per row, N] in the field's own dtype, so that a tile's scales are adjacent.
                 Where blocks cross rows there is one row of all the values.

A weight summed by whole rows is already an operand of a dot, and is used as it is stored.
"""

from samebits.backend import Extent, Layout
from samebits.formats.layout import ceil_div

K_TILE_BYTES = 32


def k_tile_elems(code_bits: int) -> int:
    return 2 * K_TILE_BYTES if code_bits <= 4 else K_TILE_BYTES


def tiles(layout: Layout) -> dict[str, Extent]:
    """By the name of the field."""
    n, k = layout.shape
    rows = 1 if layout.blocks_cross_rows else n
    extents = {}
    for name, field in layout.encoding.repacked_fields.items():
        if name == "code":
            extents[name] = Extent(
                (ceil_div(k, k_tile_elems(field.bits)), n, K_TILE_BYTES), "uint8"
            )
        else:
            values = layout.lines * layout.line_values(name)
            extents[name] = Extent((values // max(rows, 1), rows), field.dtype)
    return extents
