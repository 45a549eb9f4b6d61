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
        bits = tiling.code_bits - 4
        high = _interleave(words >> 4 & _NIBBLES).reshape(len(words), -1, 4 // bits)
        merged = sum(high[..., i] << bits * i for i in range(4 // bits))
        parts = [_interleave(words & _NIBBLES), np.asarray(merged)]
    for part, view in zip(parts, _code_views(tiling, into), strict=True):
        view[...] = part.reshape(view.shape)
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
        words = _separate(low)
        if bits := tiling.code_bits - 4:
            mask = np.uint32(0x11111111 * ((1 << bits) - 1))
            high = np.stack([rest[0] >> bits * i & mask for i in range(4 // bits)], axis=-1)
            words |= _separate(high.reshape(low.shape)) << 4
    found = {"code": words.view(np.uint8).reshape(rows, k_tiles * COLUMNS)}
    for name, field in tiling.fields.items():
        values = _field_view(field, tiles).copy().view(dtypes.numpy_dtype(field.dtype))
        found[name] = values.reshape(rows, k_tiles * field.values)
    return found


def _interleave(words: HostArray) -> HostArray:
    """Each two words of four small bytes become the low and the high nibbles of one."""
    return words[:, 0::2] | words[:, 1::2] << 4


def _separate(words: HostArray) -> HostArray:
    return np.stack([words & _NIBBLES, words >> 4 & _NIBBLES], axis=-1)


def _code_views(tiling: Tiling, tiles: HostArray) -> list[HostArray]:
    """The one or two parts of the codes, each as row tiles, their rows, K tiles and words."""
    words, views, start = tiles.view("<u4"), [], 0
    for bits in filter(None, (4, tiling.code_bits - 4)):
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
