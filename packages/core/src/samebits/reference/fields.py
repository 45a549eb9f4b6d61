"""Packs a format's fields into its planes and back, by the pieces that the spec lists.

A field is an array of lines, or scale rows, by values, in the field's own dtype.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from samebits.arrays import HostArray, dtypes
from samebits.formats.encoding import Field
from samebits.formats.layout import Layout
from samebits.spec import Piece

Fields = Mapping[str, HostArray]


def unpack(layout: Layout, planes: Mapping[str, HostArray]) -> dict[str, HostArray]:
    return {name: unpack_one(layout, planes, name) for name in layout.encoding.fields}


def unpack_one(layout: Layout, planes: Mapping[str, HostArray], name: str) -> HostArray:
    field = layout.encoding.fields[name]
    if name == "group":
        return planes[field.plane]
    values = values_of(field, planes[field.plane]).reshape(layout.field_shape(name))
    return values & np.uint8(layout.encoding.largest_code) if name == "zero_point" else values


def values_of(field: Field, stored: HostArray) -> HostArray:
    """A field's values in a plane, or in whole records of it, in any shape."""
    if not field.pieces:
        return stored
    records = stored.reshape(-1, field.record_bytes)
    values = np.zeros((len(records), field.record_values), dtypes.numpy_dtype(field.dtype))
    for piece in field.pieces:
        own = values[:, piece.first : piece.first + piece.count].view(np.uint8)
        own = own.reshape(len(records), piece.count, values.itemsize)[..., : piece.width]
        own |= _bits(piece, records).reshape(own.shape)
    return values


def _bits(piece: Piece, records: HostArray) -> HostArray:
    """What a piece adds to its values. Runs move whole, since NumPy is slow on short axes."""
    stored = np.ascontiguousarray(records[:, piece.byte : piece.byte + piece.nbytes]).ravel()
    mask, run = (1 << min(piece.bits, 8)) - 1, np.dtype((np.void, piece.run * piece.width))
    if piece.bits >= 8 and not piece.shift:
        return stored
    if run.itemsize == 1:
        every = np.arange(256, dtype=np.uint8)[:, None]
        table = (every >> np.array(piece.lanes, np.uint8) & mask) << piece.shift
        return table.view((np.void, len(piece.lanes))).take(stored).view(np.uint8)
    lanes = [((stored >> lane & mask) << piece.shift).view(run) for lane in piece.lanes]
    return np.stack(lanes, axis=1).view(np.uint8)


def pack(layout: Layout, fields: Fields) -> dict[str, HostArray]:
    planes: dict[str, HostArray] = {}
    for name, values in fields.items():
        field = layout.encoding.fields[name]
        if not field.pieces:
            planes[field.plane] = values
            continue
        values = np.ascontiguousarray(values).reshape(-1, field.record_values)
        records = planes.setdefault(
            field.plane, np.zeros((len(values), field.record_bytes), np.uint8)
        )
        for record_bytes, lane, value_bytes, shift, mask in _moves(field, records, values):
            record_bytes |= ((value_bytes >> shift) & mask) << lane
    return planes


def _moves(
    field: Field, records: HostArray, values: HostArray
) -> Iterator[tuple[HostArray, np.uint8, HostArray, np.uint8, np.uint8]]:
    """Bytes of the records and a bit in them, bytes of the values and a bit in them, and a mask.

    One move covers one lane of a piece, so that it touches no byte twice. The bytes are views.
    """
    for piece in field.pieces:
        cycles = len(records), piece.count // (piece.run * len(piece.lanes))
        stored = records[:, piece.byte : piece.byte + piece.nbytes]
        own = values[:, piece.first : piece.first + piece.count].view(np.uint8)
        own = own.reshape(*cycles, len(piece.lanes), piece.run, values.itemsize)
        mask = np.uint8((1 << min(piece.bits, 8)) - 1)
        for turn, lane in enumerate(piece.lanes):
            yield (
                stored.reshape(*cycles, piece.run, piece.width),
                np.uint8(lane),
                own[:, :, turn, :, : piece.width],
                np.uint8(piece.shift),
                mask,
            )
