"""Fields to floats (dequantize.value)."""

from collections.abc import Mapping

import numpy as np

from samebits.arrays import HostArray
from samebits.backend import Task
from samebits.layout import Layout
from samebits.reference import floats
from samebits.reference.fields import Fields, unpack


def decode(task: Task, planes: Mapping[str, HostArray]) -> HostArray:
    layout, encoding = task.layout, task.layout.encoding
    fields = unpack(layout, planes)

    def per_element(values: HostArray) -> HostArray:
        if "group" in fields:
            return np.take(values, fields["group"], axis=1, mode="clip")
        if encoding.sub_block_elems is None:
            return values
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
        value = level * per_element(scale)
    else:
        before, after = map(np.float32, encoding.divisor_factors)
        value = (level * per_element(scale * before)) * after
    if "minimum" in fields:
        value = value - per_element(sub_block_factor(layout, fields, "minimum"))
    assert task.dtype is not None
    return floats.write(value, task.dtype)


def sub_block_factor(layout: Layout, fields: Fields, name: str) -> HostArray:
    """The scale or the minimum of each sub-block: the block's, times the sub-block's if any."""
    factor = floats.read_scale(fields[name])
    if (multiples := fields.get(f"sub_{name}")) is None:
        return factor
    sub_blocks = layout.block_elems // (layout.encoding.sub_block_elems or 1)
    return np.repeat(factor, sub_blocks, axis=1) * multiples.astype(np.float32)
