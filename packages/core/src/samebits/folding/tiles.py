"""Between tiles and plain arrays of rows: unsigned codes, and the values of each field."""

from collections.abc import Mapping

import numpy as np

from samebits.arrays import HostArray, dtypes
from samebits.folding.tiling import COLUMNS, ROWS, RUN, TileField, Tiling

_NIBBLES = np.uint32(0x0F0F0F0F)
_RUNS = COLUMNS // RUN


def pack(tiling: Tiling, arrays: Mapping[str, HostArray], into: HostArray) -> None:
    """The arrays are already padded to the whole tiles of `into`."""
    words = arrays["code"].view("<u4")
    if tiling.code_bits == 8:
        parts = [words.reshape(len(words), -1, 2, 4)[:, :, half] for half in range(2)]
    elif tiling.table:
        pairs = arrays["code"].view("<u2")
        parts = [(pairs | pairs >> 4).astype(np.uint8).view("<u4")]
    elif tiling.code_bits == 4:
        parts = [_interleave(words)]
    else:
        parts = [_squeeze(words >> shift, bits) for shift, bits in _parts(tiling)]
    for part, view in zip(parts, _code_views(tiling, into), strict=True):
        view[...] = part.reshape(view.shape)
    if tiling.paired_sub_scales:
        both = arrays["sub_scale"] | arrays["sub_minimum"] << 4
        arrays = {**arrays, "sub_scale": both, "sub_minimum": both}
    for name, field in tiling.fields.items():
        view = _field_view(field, into)
        view[...] = arrays[name].view(view.dtype).reshape(view.shape)


def unpack(tiling: Tiling, tiles: HostArray) -> dict[str, HostArray]:
    k_tiles, rows = len(tiles), tiles.shape[1] * ROWS
    low, *rest = (
        view.copy().reshape(-1, view.shape[-1] // _RUNS) for view in _code_views(tiling, tiles)
    )
    if tiling.code_bits == 8:
        words = np.concatenate([low, *rest], axis=-1)
    elif tiling.table:
        pairs = low.view(np.uint8).astype("<u2")
        words = (pairs | pairs << 4) & 0x0F0F
    else:
        held = zip((low, *rest), _parts(tiling), strict=True)
        words = np.bitwise_or.reduce([_spread(part, bits) << shift for part, (shift, bits) in held])
    found = {"code": words.view(np.uint8).reshape(rows, k_tiles * COLUMNS)}
    for name, field in tiling.fields.items():
        values = _field_view(field, tiles).copy().view(dtypes.numpy_dtype(field.dtype))
        found[name] = values.reshape(rows, k_tiles * field.values)
    if tiling.paired_sub_scales:
        found["sub_scale"] &= 15
        found["sub_minimum"] >>= 4
    return found


def _parts(tiling: Tiling) -> list[tuple[int, int]]:
    """A tile stores codes in one or two parts. For each: its lowest bit of a code, and how many."""
    low = 4 if tiling.code_bits >= 4 else 2
    return [(0, low), (low, tiling.code_bits - low)][: 1 + (tiling.code_bits > low)]


def _squeeze(words: HostArray, bits: int) -> HostArray:
    """Packs the low `bits` of each byte: first in pairs, as nibbles, which then share words."""
    nibbles = _interleave(words & np.uint32(0x01010101 * ((1 << bits) - 1)))
    nibbles = nibbles.reshape(len(words), -1, 4 // bits)
    return np.asarray(sum(nibbles[..., i] << bits * i for i in range(4 // bits)))


def _spread(part: HostArray, bits: int) -> HostArray:
    mask = np.uint32(0x11111111 * ((1 << bits) - 1))
    nibbles = np.stack([part >> bits * i & mask for i in range(4 // bits)], axis=-1)
    return _separate(nibbles.reshape(len(part), part.shape[1] * 4 // bits))


def _interleave(words: HostArray) -> HostArray:
    """Each two words of four small bytes become the low and the high nibbles of one."""
    return words[:, 0::2] | words[:, 1::2] << 4


def _separate(words: HostArray) -> HostArray:
    return np.stack([words & _NIBBLES, words >> 4 & _NIBBLES], axis=-1)


def _code_views(tiling: Tiling, tiles: HostArray) -> list[HostArray]:
    """The one or two parts of the codes, each as row tiles, their rows, K tiles and words."""
    words, views, start = tiles.view("<u4"), [], 0
    for _, bits in _parts(tiling):
        row_words = COLUMNS * bits // 32
        part = words[..., start : start + ROWS * row_words]
        views.append(part.reshape(*tiles.shape[:2], ROWS, row_words).transpose(1, 2, 0, 3))
        start += ROWS * row_words
    return views


def _field_view(field: TileField, tiles: HostArray) -> HostArray:
    """As row tiles, their halves, the rows of those, K tiles and values. They are integers, which
    move without touching a NaN."""
    size = dtypes.numpy_dtype(field.dtype).itemsize
    part = tiles.view(f"<u{size}")[..., field.start // size :][..., : ROWS * field.values]
    return part.reshape(*tiles.shape[:2], ROWS // 2, field.values, 2).transpose(1, 4, 2, 0, 3)
