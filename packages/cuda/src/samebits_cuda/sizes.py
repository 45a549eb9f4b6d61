"""The sizes of a prepared weight (kernels/tiles.cuh), and of x's tiles (kernels/x_tiles.cuh)."""

import functools

from samebits.backend import Encoding, Extent, Layout
from samebits.formats.layout import ceil_div

WARP = 32
WARPGROUP = 4 * WARP
TILE_ROWS = 16
TILE_TOKENS = 8
OCTET = 8
K_TILE_ELEMS = 64
X_TILE_ELEMS = 2 * K_TILE_ELEMS
# The columns of one token that a thread quantizes or lays out.
X_RUN = 16
FOR_KERNELS = {
    "WARP": WARP,
    "TILE_ROWS": TILE_ROWS,
    "TILE_TOKENS": TILE_TOKENS,
    "OCTET": OCTET,
    "K_TILE_ELEMS": K_TILE_ELEMS,
    "X_TILE_ELEMS": X_TILE_ELEMS,
    "X_RUN": X_RUN,
}
"""The preamble declares these."""


def has_tiled_fields(layout: Layout) -> bool:
    """Scales of whole rows, and of blocks that cross rows, stay in their stored order."""
    return layout.encoding.block_elems is not None and not layout.blocks_cross_rows


def k_tile_bytes(encoding: Encoding) -> int:
    """The bytes of one tile's codes."""
    return TILE_ROWS * K_TILE_ELEMS // (2 if encoding.fields["code"].bits <= 4 else 1)


def step_elems(encoding: Encoding) -> int:
    """The decode matmul's step along K."""
    return max(encoding.activation.block_elems or 0, K_TILE_ELEMS)


@functools.cache
def step_bytes(encoding: Encoding, elems: int | None = None) -> int:
    """The bytes of one tile's codes and other fields in so many columns, by default a step's."""
    elems = elems or step_elems(encoding)
    total = elems // K_TILE_ELEMS * k_tile_bytes(encoding)
    for field in encoding.repacked_fields.values():
        if field.elems is not None and field.elems > 1:
            total += Extent((TILE_ROWS, ceil_div(elems, field.elems)), field.dtype).nbytes
    return total


def x_bytes(encoding: Encoding, elems: int) -> int:
    """The bytes of so many elements of x, with the factors that this weight needs."""
    block = encoding.activation.block_elems
    return elems + (elems // block * (8 if "minimum" in encoding.fields else 4) if block else 0)


def folded_x_tile_bytes(tokens: int) -> int:
    """A tile of kernels/folded_x_tiles.cuh has a block's codes and its ratio for each token."""
    return tokens * (X_TILE_ELEMS + 4)


def tiles(layout: Layout) -> dict[str, Extent]:
    """The buffers of a prepared weight, by the name of the field."""
    n, k = layout.shape
    tile_count, extents = ceil_div(n, TILE_ROWS), {}
    for name, field in layout.encoding.repacked_fields.items():
        shape: tuple[int, ...]
        if name == "code":
            shape = (ceil_div(k, K_TILE_ELEMS), tile_count, k_tile_bytes(layout.encoding))
        elif field.elems is not None and has_tiled_fields(layout):
            span = max(field.elems, K_TILE_ELEMS)
            shape = (ceil_div(k, span), tile_count, TILE_ROWS * span // field.elems)
        else:
            shape = (layout.lines * layout.line_values(name),)
        extents[name] = Extent(shape, "uint8" if name == "code" else field.dtype)
    return extents
