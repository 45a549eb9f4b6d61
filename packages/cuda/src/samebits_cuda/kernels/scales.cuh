// From the bits of a stored scale to its value.
#pragma once
#include "floats.cuh"
#include "memory.cuh"

// A ue8m0 byte is an f32's exponent. So 0 gives zero, and 255 an infinity, which reads as NaN.
template <class F> DEVICE float upcast_scale(u32 bits) {
    return UE8M0_SCALES ? __uint_as_float(bits << 23) : upcast<typename F::Value>(bits);
}

// arithmetic.scale_floor and arithmetic.non_finite.
DEVICE float read_scale(float scale, float floor = SCALE_FLOOR) {
    return is_finite(scale) ? zero_below(scale, floor) : __uint_as_float(NAN_F32);
}

template <class F> DEVICE float read_scale(u32 bits) {
    const float scale = upcast_scale<F>(bits);
    // No f16 is below the floor.
    return read_scale(scale, same<typename F::Value, F16> ? 0.0f : SCALE_FLOOR);
}

// dequantize.nested, for the code of block `block`.
DEVICE float nested_scale(const Buffers& planes, u32 code, u64 block) {
    const float outer = __ldg((const float*)planes.nested_scale + block / OUTER_BLOCKS);
    const float offset = read_scale(__ldg((const float*)planes.nested_offset));
    const float level = __uint_as_float(NESTED_TABLE[code]);
    const float scale = level * read_scale(outer, NESTED_SCALE_FLOOR) + offset;
    return nan_unless_finite(fabsf(scale) < SCALE_FLOOR ? 0.0f : scale);
}

// dequantize.row_scale, for a block's E4M3 byte.
DEVICE float scale_under_row(const Buffers& planes, u32 byte, i64 row) {
    if ((byte & 0x7f) == 0x7f) return __uint_as_float(NAN_F32);
    const float outer = read_scale(__ldg((const float*)planes.row_scale + row));
    return read_scale(f16_to_f32(u16(e4m3_to_f16_pair(byte))) * outer);
}
