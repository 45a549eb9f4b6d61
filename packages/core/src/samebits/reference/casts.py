"""The casts (spec/operations/). Each gives its result's elements in order, in any shape."""

import numpy as np

from samebits import spec
from samebits.arrays import HostArray
from samebits.backend.collected import plans
from samebits.reference import floats


@plans("extend_to_u8")
def extend_to_u8(packed: HostArray, count: int) -> HostArray:
    return np.stack([packed & np.uint8(15), packed >> np.uint8(4)], axis=-1).ravel()[:count]


@plans("extend_to_u16")
def extend_to_u16(src: HostArray, count: int, bits: int) -> HostArray:
    return extend_to_u8(src, count) if bits == 4 else src.ravel()[:count]


@plans("compact_to_u4")
def compact_to_u4(codes: HostArray) -> HostArray:
    pairs = np.pad(codes.ravel() & np.uint8(15), (0, codes.size % 2))
    return pairs[0::2] | pairs[1::2] << np.uint8(4)


@plans("transpose_u4")
def transpose_u4(packed: HostArray, rows: int, cols: int) -> HostArray:
    return compact_to_u4(extend_to_u8(packed, rows * cols).reshape(rows, cols).T)


@plans("fuse_scales_and_zeros")
def fuse_scales_and_zeros(scales: HostArray, zeros: HostArray | None) -> HostArray:
    s = floats.read(scales.ravel())
    z = floats.ZERO if zeros is None else floats.read(zeros.ravel())
    return floats.write(np.stack([s, -z * s], axis=-1), "float16")


@plans("interleave_output_dims")
def interleave_output_dims(a: HostArray, b: HostArray) -> HostArray:
    return np.stack([a.ravel(), b.ravel()], axis=-1)


@plans("adjust_ue8m0_scale_for_half")
def adjust_ue8m0_scale_for_half(scales: HostArray) -> HostArray:
    constants = spec.load().constants("adjust_ue8m0_scale_for_half")
    exponents = scales.ravel().astype(np.int16) - constants.bias_difference
    return np.clip(exponents, 0, constants.largest_exponent)


@plans("blockscale_to_groupscale")
def blockscale_to_groupscale(scales: HostArray, dtype: str, block_size: int) -> HostArray:
    return np.repeat(floats.write(floats.read(scales.ravel()), dtype), block_size)
