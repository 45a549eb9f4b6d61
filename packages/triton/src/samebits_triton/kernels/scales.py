"""From a stored scale to its value, and back."""

import triton
import triton.language as tl

from samebits_triton.kernels import fields, floats


@triton.jit
def upcast(stored: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """A ue8m0 byte is an f32's exponent. So 0 gives zero, and 255 an infinity."""
    if FORMAT.ue8m0_scales:
        return floats.from_bits(stored.to(tl.int32) << 23)
    elif FORMAT.e4m3_scales:
        code = stored.to(tl.int32)
        return floats.nan_unless(code & 0x7F != 0x7F, floats.e4m3_over_256(code) * 256.0)
    else:
        return floats.upcast(stored)


@triton.jit
def downcast(scale: tl.tensor, FORMAT: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    if FORMAT.ue8m0_scales:
        return (floats.bits_of(scale) >> 23).to(tl.uint8)
    elif FORMAT.e4m3_scales:
        return floats.to_e4m3(scale)
    else:
        return floats.downcast(scale, FORMAT.scale.dtype, PTX)


@triton.jit
def _floored(scale: tl.tensor, FLOOR: tl.constexpr) -> tl.tensor:
    return floats.nan_unless(floats.is_finite(scale), floats.zero_below(scale, FLOOR))


@triton.jit
def read(stored: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """arithmetic.scale_floor and arithmetic.non_finite."""
    scale = upcast(stored, FORMAT)
    if stored.dtype == tl.float16:  # No f16 but zero is below the floor.
        return floats.nan_unless(floats.is_finite(scale), scale)
    else:
        return _floored(scale, FORMAT.scale_floor)


@triton.jit
def under_row_scale(stored: tl.tensor, row_scale: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """dequantize.row_scale."""
    FLOOR: tl.constexpr = FORMAT.scale_floor
    return _floored(upcast(stored, FORMAT) * _floored(row_scale, FLOOR), FLOOR)


@triton.jit
def nested(
    code: tl.tensor,
    block: tl.tensor,
    exists: tl.tensor,
    planes: tl.tuple,
    levels: tl.tensor,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    """dequantize.nested, for the code of each block. One that does not exist has scale 0."""
    outer_block = block.to(tl.uint64) // (FORMAT.nested_scale.elems // FORMAT.block_elems)
    outer = tl.load(planes.nested_scale + outer_block, exists, fields.FILL)
    offset = _floored(tl.load(planes.nested_offset), FORMAT.scale_floor)
    scale = (
        tl.load(levels + code.to(tl.int32)) * _floored(outer, FORMAT.nested_scale_floor) + offset
    )
    is_zero = (tl.abs(scale) < FORMAT.scale_floor) | ~exists
    return floats.nan_unless_finite(tl.where(is_zero, 0.0, scale))
