"""Fields to floats (dequantize.value)."""

import numpy as np

from samebits.arrays import HostArray
from samebits.backend import Buffers, Request
from samebits.backend.collected import plans
from samebits.formats.layout import Layout
from samebits.reference import floats
from samebits.reference.fields import Fields, unpack


@plans("dequantize")
def dequantize(request: Request, planes: Buffers) -> HostArray:
    values = _values(request.layout, unpack(request.layout, planes))
    return floats.write(values, request.attributes["dtype"])


def _values(layout: Layout, fields: Fields) -> HostArray:
    encoding = layout.encoding

    def per_element(values: HostArray) -> HostArray:
        if "group" in fields:
            return np.take(values, fields["group"], axis=1, mode="clip")
        if encoding.sub_block_elems is None:
            return values
        if (rows := encoding.format.blocks.rows) > 1:
            matrix, row = np.divmod(np.arange(layout.lines), max(layout.matrix_rows, 1))
            values = values[matrix * layout.matrix_scale_rows + row // rows]
        return np.repeat(values, encoding.sub_block_elems, axis=1)[:, : layout.line_elems]

    code = fields["code"][:, : layout.line_elems]
    table = encoding.format.decoder.table
    level = np.array(table, np.float32)[code] if table else code.astype(np.float32)
    if offset := encoding.format.decoder.offset:
        level = level - np.float32(offset)
    if "zero_point" in fields:
        level = level - per_element(fields["zero_point"]).astype(np.float32)
    scale = sub_block_factor(layout, fields, "scale")
    if encoding.divisor_factors is None:
        value: HostArray = level * per_element(scale)
    else:
        before, after = map(np.float32, encoding.divisor_factors)
        value = (level * per_element(scale * before)) * after
    if "minimum" in fields:
        value = value - per_element(sub_block_factor(layout, fields, "minimum"))
    return value


def _nested_scales(layout: Layout, nested: Layout, fields: Fields) -> HostArray:
    """dequantize.nested."""
    floor = layout.encoding.scale_floor
    centered = _values(nested, {"code": fields["scale"], "scale": fields["nested_scale"]})
    scale = floats.read_scale(centered + floats.read_scale(fields["nested_offset"], floor), floor)
    return np.where(scale == floats.ZERO, floats.ZERO, scale)


def sub_block_factor(layout: Layout, fields: Fields, name: str) -> HostArray:
    """The scale or the minimum of each sub-block: the block's, times the sub-block's if any."""
    if layout.nested is not None:
        return _nested_scales(layout, layout.nested, fields)
    decoder, floor = layout.encoding.format.decoder, layout.encoding.scale_floor
    stored = fields[name]
    if decoder.scale == "ue8m0":
        stored = floats.from_ue8m0(stored)
    elif decoder.scale == "e4m3":
        stored = floats.from_e4m3(stored) * floats.read_scale(fields["row_scale"], floor)
    factor = floats.read_scale(stored, floor)
    if name == "minimum" and layout.encoding.adds_minimum:
        factor = -factor
    if (multiples := fields.get(f"sub_{name}")) is None:
        return factor
    sub_blocks = layout.block_elems // (layout.encoding.sub_block_elems or 1)
    offset = np.float32(decoder.sub_scale_offset if name == "scale" else 0)
    return np.repeat(factor, sub_blocks, axis=1) * (multiples.astype(np.float32) - offset)
