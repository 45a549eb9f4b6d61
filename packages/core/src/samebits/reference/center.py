"""The offset of nested scales (quantize.nested_offset)."""

import numpy as np

from samebits import spec
from samebits.arrays import HostArray
from samebits.backend import Buffers, Request
from samebits.backend.collected import plans
from samebits.reference import blocks, floats


@plans("center")
def center(request: Request, buffers: Buffers) -> dict[str, HostArray]:
    layout, scales = request.layout, buffers["scales"]
    has_nan = np.isnan(blocks.cut(layout, scales)).any(axis=-1)
    kept = np.repeat(~has_nan, layout.block_elems)[: scales.size]
    sums = np.zeros(1 << scales.size.bit_length(), np.float32)
    sums[: scales.size] = np.where(kept, scales, floats.ZERO)
    while sums.size > 1:
        sums = sums[0::2] + sums[1::2]
    mean = sums / np.float32(np.count_nonzero(kept))
    usable = np.isfinite(mean) & (mean >= np.float32(spec.load().arithmetic.block_floor))
    offset = np.where(usable, mean, floats.ZERO)
    return {"centered": scales - offset, "offset": offset}
