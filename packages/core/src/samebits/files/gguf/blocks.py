"""A GGUF tensor's bytes as planes, and back. Except for MXFP4, the bytes are the one plane."""

import numpy as np

from samebits.arrays import Extent, HostArray
from samebits.errors import ArgumentError
from samebits.formats.layout import Layout
from samebits.ops.tensor import QuantizedTensor

MXFP4 = "mxfp4"
"""In ggml, a block is its scale, then bytes with its first half low and its second half high."""


def extent(layout: Layout) -> Extent:
    if (format := layout.encoding.format.name) != MXFP4:
        (plane,) = layout.planes.values()
        return plane
    if layout.shape[-1] % (block := layout.block_elems):
        raise ArgumentError(
            f"shape is {layout.shape}; in a GGUF, {format} needs rows in multiples of {block}"
        )
    return Extent((*layout.planes["scales"].shape, 1 + block // 2), "uint8")


def unpack(layout: Layout, data: HostArray) -> QuantizedTensor:
    if (format := layout.encoding.format.name) != MXFP4:
        return QuantizedTensor.from_planes(format, layout.shape, dict.fromkeys(layout.planes, data))
    even, odd = data[..., 1::2], data[..., 2::2]
    codes = np.concatenate([even & 15 | odd << 4, even >> 4 | odd & 240], axis=-1)
    planes = {"codes": codes, "scales": data[..., 0].copy()}
    return QuantizedTensor.from_planes(format, layout.shape, planes)


def pack(w: QuantizedTensor) -> HostArray:
    if w.format != MXFP4:
        (plane,) = w.planes.values()
        return plane
    data, scales = np.empty(*extent(w.layout)), w.planes["scales"]
    codes = w.planes["codes"].reshape(*scales.shape, w.layout.block_elems // 2)
    first, second = np.split(codes, 2, axis=-1)
    data[..., 0] = scales
    data[..., 1::2], data[..., 2::2] = first & 15 | second << 4, first >> 4 | second & 240
    return data
