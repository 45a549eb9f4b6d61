"""Narrow tiles, which take one byte for a block's nested scale, as the stored weight does.

The r of fold.codes does not fit a byte: a row's largest is usually 256. But an r of 255 gives every
level the same w8 as that, so most weights lose no bit. One that would keeps its wide tiles.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from samebits import spec
from samebits.arrays import HostArray
from samebits.folding.tiling import Tiling
from samebits.formats.layout import Layout

_Buffers = Mapping[str, HostArray]
_MOST = np.iinfo(np.uint8).max


def narrowed(layout: Layout, wide: _Buffers) -> dict[str, HostArray]:
    """The buffers with narrow tiles if those give the same w8, and otherwise as they are."""
    tiles, tiling = wide["tiles"], Tiling.of(layout)
    if Tiling.narrow_of(layout) is None or not tiles.size:
        return dict(wide)
    codes, r = np.split(tiles, [tiling.fields["factor"].start], axis=-1)
    r = r.view(np.int16)
    # A w8 is monotonic in r, so what holds for the ends holds between them.
    ends = np.array([r.min(), r.max()], np.int32)
    if not np.array_equal(_w8(tiling, ends), _w8(tiling, ends.clip(0, _MOST))):
        return dict(wide)
    rows = wide["rows"].copy()
    rows[..., 0] = rows[..., 0] != 0  # With an F of 1, fold.codes turns the byte into itself.
    return {"tiles": np.concatenate([codes, r.clip(0, _MOST).astype(np.uint8)], -1), "rows": rows}


def alike(layout: Layout, tiles: Sequence[HostArray]) -> list[HostArray]:
    """The tiles of weights in one format, such that one array can hold them all."""
    tilings = [Tiling.of(layout, each) for each in tiles]
    if len(set(tilings)) == 1:
        return list(tiles)
    return [_widened(t, each) if t.narrow else each for t, each in zip(tilings, tiles, strict=True)]


def _widened(narrow: Tiling, tiles: HostArray) -> HostArray:
    codes, r = np.split(tiles, [narrow.fields["scale"].start], axis=-1)
    return np.concatenate([codes, r.astype(np.int16).view(np.uint8)], -1)


def _w8(tiling: Tiling, r: HostArray) -> HostArray:
    bits = spec.load().fold.fraction_bits
    return (np.outer(r, tiling.table) + (1 << bits - 1)) >> bits
