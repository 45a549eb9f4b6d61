"""The extents of the prepared layout, which glsl/tiles.glsl describes."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

from samebits.arrays import dtypes
from samebits.backend import Extent, Layout
from samebits.formats.layout import ceil_div

TILE_ROWS = 16
CHUNK_ELEMS = 32


class Tile(NamedTuple):
    """The bytes that TILE_ROWS rows take."""

    code_bytes: int
    factor_bytes: int
    field_at: Mapping[str, int]
    """Where each field starts among the factors. Empty if the scales keep their stored order."""


@functools.lru_cache(maxsize=4096)
def tile(layout: Layout) -> Tile:
    fields, k = layout.encoding.repacked_fields, layout.shape[1]
    chunk_bytes = CHUNK_ELEMS // (2 if fields["code"].bits <= 4 else 1)
    field_at, factor_bytes = {}, 0
    if layout.encoding.block_elems is not None and not layout.blocks_cross_rows:
        # The shaders take the scale to come first.
        for name in sorted(fields.keys() - {"code"}, key=lambda n: (n != "scale", n)):
            field_at[name] = factor_bytes
            values = TILE_ROWS * ceil_div(k, fields[name].elems or 1)
            factor_bytes += values * dtypes.numpy_dtype(fields[name].dtype).itemsize
    return Tile(TILE_ROWS * ceil_div(k, CHUNK_ELEMS) * chunk_bytes, factor_bytes, field_at)


def prepared(layout: Layout) -> Mapping[str, Extent]:
    sizes, tiles = tile(layout), ceil_div(layout.shape[0], TILE_ROWS)
    factors = Extent((tiles, sizes.factor_bytes), "uint8")
    found = {
        "tile.codes": Extent((tiles, sizes.code_bytes), "uint8"),
        "tile.factors": factors
        if sizes.field_at
        else layout.planes[layout.encoding.fields["scale"].plane],
    }
    if layout.nested is not None:
        found["tile.outer"] = Extent((1 + layout.line_values("nested_scale"),), "float32")
    return found
