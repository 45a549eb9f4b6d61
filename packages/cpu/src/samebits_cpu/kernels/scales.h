// The scale, the minimum and the zero point of a sub-block, as a decoder reads them. `index` counts
// the sub-blocks of the whole tensor.
#pragma once
#include "fields.h"

// arithmetic.scale_floor and arithmetic.non_finite.
INLINE float read_scale(float stored, float floor) {
    if (!is_finite(stored)) return NAN;
    return __builtin_fabsf(stored) < floor ? __builtin_copysignf(0.0f, stored) : stored;
}

INLINE float float_at(Field field, const Tensor* t, i64 index, float floor) {
    return read_scale(load_one(float_place(field, t, index), 0), floor);
}

INLINE float scale_at(const Tensor* t, u64 index) {
    if (NESTED_SCALE.bits) {  // dequantize.nested
        const float outer = float_at(NESTED_SCALE, t, index / OUTER_BLOCKS, NESTED_SCALE_FLOOR);
        const float centered = NESTED_TABLE[value_at(SCALE, t, index)] * outer;
        return read_scale(centered + float_at(NESTED_OFFSET, t, 0, SCALE_FLOOR), SCALE_FLOOR) +
               0.0f;
    }
    if (UE8M0_SCALES) return read_scale(BITS(value_at(SCALE, t, index) << 23, float), SCALE_FLOOR);
    if (E4M3_SCALES) {  // dequantize.row_scale
        const i32 code = value_at(SCALE, t, index);
        const float outer = float_at(ROW_SCALE, t, index / t->line_sub_blocks, SCALE_FLOOR);
        return (code & 0x7f) == 0x7f ? NAN : read_scale(from_e4m3(code)[0] * outer, SCALE_FLOOR);
    }
    const float scale = float_at(SCALE, t, index / SUB_SCALE.record_values, SCALE_FLOOR);
    if (!SUB_SCALE.bits) return scale;
    return scale * (float)(value_at(SUB_SCALE, t, index) - SUB_SCALE_OFFSET);
}

// What is taken from a value.
INLINE float minimum_at(const Tensor* t, u64 index) {
    if (!MINIMUM.bits) return 0.0f;
    const float stored = float_at(MINIMUM, t, index / SUB_SCALE.record_values, SCALE_FLOOR);
    const float minimum = ADDS_MINIMUM ? -stored : stored;
    return SUB_MINIMUM.bits ? minimum * (float)value_at(SUB_MINIMUM, t, index) : minimum;
}

// The code whose level is 0, in a format without a table.
INLINE i32 zero_at(const Tensor* t, u64 index) {
    return OFFSET + (ZERO_POINT.bits ? value_at(ZERO_POINT, t, index) & LARGEST_CODE : 0);
}
