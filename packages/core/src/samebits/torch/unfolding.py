"""A folded weight's stored planes, rebuilt on its device for a backward pass.

`samebits.unprepare` goes through the host, which would take most of a training step, and which no
CUDA graph can hold. These are its steps on bytes. docs/backends.md has the layout of the tiles.
"""

import functools
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import pad

import samebits as sb
from samebits.folding.tiling import COLUMNS, ROWS, RUN, TileField, Tiling
from samebits.formats.encoding import Field
from samebits.formats.layout import Layout, ceil_div
from samebits.ops.fold import FoldedWeight


def unfold(w: FoldedWeight, kept: Mapping[str, Tensor]) -> sb.QuantizedTensor:
    """`kept` has the planes that the tiles do not hold. Codes past the end of a line are zeros."""
    layout, (n, k), tiles = w.layout, w.shape, w._buffers["tiles"]
    tiling, fields, planes = Tiling.of(layout), layout.encoding.fields, dict(kept)
    code = fields["code"]
    is_unpadded = k == len(tiles) * COLUMNS and layout.line_values("code") == layout.line_elems
    if tiling.table and code.record_values == 2 and is_unpadded:
        # These formats' bytes hold the tiles' own pairs, which need not be taken apart.
        planes[code.plane] = in_stored_order(code, _part(tiles, 0, 4)[:n])
    else:
        _pack(code, _stored_codes(w, tiling)[..., None], planes)
    for name in fields.keys() & tiling.fields.keys():
        elems = fields[name].elems or 1
        values = _field(tiling.fields[name], tiles)[:n, :: ceil_div(elems, COLUMNS)]
        _pack(fields[name], _as_stored(layout, name, values[:, : ceil_div(k, elems)]), planes)
    for name, (shape, dtype) in layout.planes.items():
        planes[name] = planes[name].flatten().view(getattr(torch, dtype)).view(shape)
    return sb.QuantizedTensor(layout, w.dtype, planes, w._groups)


def _stored_codes(w: FoldedWeight, tiling: Tiling) -> Tensor:
    """A byte for each, in the lines of the stored weight."""
    layout, (n, k) = w.layout, w.shape
    codes = _codes(tiling, w._buffers["tiles"])[:n, :k]
    if layout.encoding.fields["code"].dtype == "int8":
        codes = codes ^ 0x80
    if w._groups is not None:
        codes = torch.empty_like(codes).index_copy_(1, w._buffers["columns"].long(), codes)
    codes = codes.reshape(layout.lines, layout.line_elems)
    padding = layout.line_values("code") - layout.line_elems
    return pad(codes, (0, padding)) if padding else codes


def in_stored_order(code: Field, pairs: Tensor) -> Tensor:
    """A tile has the first code of a pair in the low nibble, and a format may have it in either."""
    low_first = code.pieces[0].lanes[0] == 0
    return pairs if low_first else (pairs >> 4).add_(pairs, alpha=16)


def words_by_row(tiles: Tensor, start: int, bits: int) -> Tensor:
    """A view of so many bits of each code. torch copies words faster than bytes."""
    words = tiles[..., start : start + ROWS * COLUMNS * bits // 8].view(torch.int64)
    return torch.unflatten(words, 2, (ROWS, -1)).permute(1, 2, 0, 3)


def _part(tiles: Tensor, start: int, bits: int) -> Tensor:
    """So many bits of each code, as rows, runs and bytes."""
    rows = words_by_row(tiles, start, bits).contiguous()
    shape = ROWS * tiles.shape[1], len(tiles) * COLUMNS // RUN, RUN * bits // 8
    return rows.view(torch.uint8).view(shape)


def _codes(tiling: Tiling, tiles: Tensor) -> Tensor:
    """A byte for each, as rows by columns."""
    part = functools.partial(_part, tiles)

    def nibbles(packed: Tensor, together: int) -> Tensor:
        """Each so many bytes give their low nibbles, and then their high ones."""
        packed = torch.unflatten(packed, 2, (-1, together))
        return torch.stack([packed & 15, packed >> 4], 3).flatten(1)

    def spread(start: int, bits: int) -> Tensor:
        """A part of 1 or 2 bits for each code."""
        words, mask = torch.unflatten(part(start, bits), 2, (-1, 4)), 0x11 * ((1 << bits) - 1)
        pairs = torch.stack([words >> shift & mask for shift in range(0, 4, bits)], 3)
        return nibbles(pairs.flatten(2), 4)

    low = 4 if tiling.code_bits >= 4 else 2
    second, high = ROWS * COLUMNS * low // 8, tiling.code_bits - low
    if high == 4:
        return torch.cat([part(0, 4), part(second, 4)], 2).flatten(1)
    codes = nibbles(part(0, 4), 1 if tiling.table else 4) if low == 4 else spread(0, low)
    return codes | spread(second, high) << low if high else codes


def _as_stored(layout: Layout, name: str, held: Tensor) -> Tensor:
    """Both have a value's bytes as their last dimension."""
    decoder = layout.encoding.format.decoder
    if name == "scale" and decoder.scale == "e4m3":
        return held.flatten().view(torch.float16).to(torch.float8_e4m3fn).view(torch.uint8)
    if name == "sub_minimum" and Tiling.of(layout).paired_sub_scales:
        return held >> 4
    return held + offset if name == "sub_scale" and (offset := decoder.sub_scale_offset) else held


def _field(field: TileField, tiles: Tensor) -> Tensor:
    """As rows, values and bytes."""
    size = getattr(torch, field.dtype).itemsize
    own = tiles[..., field.start : field.start + ROWS * field.values * size]
    own = torch.unflatten(own, 2, (ROWS // 2, field.values, 2, size)).permute(1, 4, 2, 0, 3, 5)
    return own.reshape(ROWS * tiles.shape[1], len(tiles) * field.values, size)


def _pack(field: Field, values: Tensor, planes: dict[str, Tensor]) -> None:
    """Puts a field's values, whose last dimension is their bytes, into the bytes of its plane."""
    if not field.pieces:
        planes[field.plane] = values.contiguous()
        return
    values = values.reshape(-1, field.record_values, values.shape[-1])
    if field.plane not in planes:
        planes[field.plane] = values.new_zeros(len(values), field.record_bytes)
    for piece in field.pieces:
        stored = planes[field.plane][:, piece.byte : piece.byte + piece.nbytes]
        stored = torch.unflatten(stored, 1, (-1, piece.run, piece.width))
        own = values[:, piece.first : piece.first + piece.count, : piece.width]
        own = torch.unflatten(own, 1, (-1, len(piece.lanes), piece.run))
        for turn, lane in enumerate(piece.lanes):
            stored |= (own[:, :, turn] >> piece.shift & (1 << min(piece.bits, 8)) - 1) << lane
