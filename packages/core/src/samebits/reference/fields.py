"""Packs a format's fields into its planes and back, by the pieces that the spec lists.

A field is an array of lines, or scale rows, by values, in the field's own dtype.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from samebits.arrays import HostArray, dtypes
from samebits.formats.encoding import Field
from samebits.formats.layout import Layout

Fields = Mapping[str, HostArray]


def unpack(layout: Layout, planes: Mapping[str, HostArray]) -> dict[str, HostArray]:
    fields = {}
    for name, field in layout.encoding.fields.items():
        plane = planes[field.plane]
        if name == "group":
            fields[name] = plane
            continue
        if field.pieces:
            records = plane.reshape(-1, field.record_bytes)
            values = np.zeros((len(records), field.record_values), dtypes.numpy_dtype(field.dtype))
            value_bytes = values.view(np.uint8)
            for record_byte, position, value_byte, shift, mask in _moves(field):
                value_bytes[:, value_byte] |= (
                    (records[:, record_byte] >> position) & mask
                ) << shift
            plane = values
        fields[name] = plane.reshape(layout.field_shape(name))
    if "zero_point" in fields:
        fields["zero_point"] = fields["zero_point"] & np.uint8(layout.encoding.largest_code)
    return fields


def pack(layout: Layout, fields: Fields) -> dict[str, HostArray]:
    planes: dict[str, HostArray] = {}
    for name, values in fields.items():
        field = layout.encoding.fields[name]
        if not field.pieces:
            planes[field.plane] = values
            continue
        value_bytes = np.ascontiguousarray(values).reshape(-1, field.record_values).view(np.uint8)
        records = planes.setdefault(
            field.plane, np.zeros((len(value_bytes), field.record_bytes), np.uint8)
        )
        for record_byte, position, value_byte, shift, mask in _moves(field):
            records[:, record_byte] |= ((value_bytes[:, value_byte] >> shift) & mask) << position
    return planes


def _moves(field: Field) -> Iterator[tuple[list[int], np.uint8, list[int], np.uint8, np.uint8]]:
    """Bytes of a record and a bit in them, bytes of the values and a bit in them, and a mask.

    One move covers one lane of a piece, so that it touches no byte twice.
    """
    itemsize = dtypes.numpy_dtype(field.dtype).itemsize
    for piece in field.pieces:
        places = [piece.locate(index) for index in range(piece.count)]
        mask = np.uint8((1 << min(piece.bits, 8)) - 1)
        for lane in piece.lanes:
            chosen = [index for index, (_, bit) in enumerate(places) if bit == lane]
            for byte in range(piece.width):
                record_bytes = [places[index][0] + byte for index in chosen]
                value_bytes = [(piece.first + index) * itemsize + byte for index in chosen]
                yield record_bytes, np.uint8(lane), value_bytes, np.uint8(piece.shift), mask
