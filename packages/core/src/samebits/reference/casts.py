"""The casts (spec/operations/). Each gives its output's elements in order, in any shape."""

from collections.abc import Mapping

import numpy as np

from samebits import spec
from samebits.arrays import HostArray, dtypes
from samebits.backend import Cast
from samebits.reference import floats


def run(cast: Cast, inputs: Mapping[str, HostArray], out: HostArray) -> HostArray:
    first, *others = (array.ravel() for array in inputs.values())
    match cast.name:
        case "extend_to_u8" | "extend_to_u16":
            return (_nibbles(first) if cast.params["from_bits"] == 4 else first)[: out.size]
        case "compact_to_u4":
            return _packed(first & np.uint8(15))
        case "transpose_u4":
            rows, cols = cast.params["rows"], cast.params["cols"]
            return _packed(_nibbles(first)[: rows * cols].reshape(rows, cols).T.ravel())
        case "fuse_scales_and_zeros":
            scales, zeros = floats.read(first), floats.read(others[0]) if others else floats.ZERO
            return floats.write(np.stack([scales, -zeros * scales], axis=-1), "float16")
        case "interleave_output_dims":
            return np.stack([first, *others], axis=-1)
        case "adjust_ue8m0_scale_for_half":
            constants = spec.load().ue8m0
            exponents = first.astype(np.int16) - constants.bias_difference
            return np.clip(exponents, 0, constants.largest_exponent)
        case _:
            rounded = floats.write(floats.read(first), dtypes.name_of(out.dtype))
            return np.repeat(rounded, cast.params["block_size"])


def _nibbles(packed: HostArray) -> HostArray:
    return np.stack([packed & np.uint8(15), packed >> np.uint8(4)], axis=-1).ravel()


def _packed(nibbles: HostArray) -> HostArray:
    pairs = np.pad(nibbles, (0, nibbles.size % 2))
    return pairs[0::2] | pairs[1::2] << np.uint8(4)
