// The spec's own exp2 and log, and the other steps that the operations of a model share.
#pragma once
#include "floats.cuh"

template <class T> DEVICE float linear_factor(const u8* array, i64 index) {
    return floored(upcast<T>(load_bits<T>(array, index)), LINEAR_FACTOR_FLOOR);
}

template <class... Rest> DEVICE float horner(float x, float total, Rest... rest) {
    ((total = total * x + rest), ...);
    return total;
}

// polynomial(z - n) * 2^n. The rounded sum has n in its low bits, and those go into the exponent.
template <class... Each> DEVICE float power_of_two(float z, Each... coefficients) {
    const float rounded = z + ROUNDER, fraction = horner(z - (rounded - ROUNDER), coefficients...);
    return __uint_as_float(__float_as_uint(fraction) + (__float_as_uint(rounded) << 23));
}

// arithmetic.exp2.
DEVICE float exact_exp2(float z) {
    return power_of_two(z, EXP2_0, EXP2_1, EXP2_2, EXP2_3, EXP2_4, EXP2_5);
}

// arithmetic.log.
DEVICE float exact_log(float s) {
    const int e = (__float_as_int(s) - __float_as_int(ROOT_HALF)) >> 23;
    const float m = __uint_as_float(__float_as_uint(s) - (u32(e) << 23)),
                t = (m - 1.0f) / (m + 1.0f);
    return float(e) * LN_2 + t * horner(t * t, LOG_0, LOG_1, LOG_2, LOG_3, LOG_4);
}

DEVICE float residual_add(float a, float b) { return flush(flush(a) + flush(b)); }

// From the largest power on, the quotient is not used. An infinite gate is divided by 1.
DEVICE float silu_mul(float gate, float up) {
    constexpr float MOST = SILU_MUL_LARGEST_POWER;
    const float z = -gate * LOG2_E, divisor = 1.0f + exact_exp2(fmaxf(z, -MOST));
    const float s = divisor == 1.0f ? gate : divide_in_range(gate, divisor);
    const bool vanishes = z >= MOST || fabsf(s) < SILU_MUL_FACTOR_FLOOR;
    return (vanishes ? 0.0f : s) * floored(up, SILU_MUL_FACTOR_FLOOR);
}

// COUNT neighbouring floats. Those from `valid` on are zeros.
template <class T, int COUNT>
DEVICE void load_run(float (&values)[COUNT], const u8* from, int valid) {
    const auto chunk = load_chunk<COUNT * sizeof(T)>(from, valid * int(sizeof(T)));
#pragma unroll
    for (int i = 0; i < COUNT; ++i) values[i] = upcast<T>(chunk.template get<8 * sizeof(T)>(i));
}

// None may be subnormal.
template <class T, int COUNT>
DEVICE void store_run(u8* to, const float (&values)[COUNT], int valid) {
    if constexpr (COUNT == 1) {
        store_bits<T>(to, 0, downcast<T>(values[0]));
    } else {
        store_chunk(to, downcast_all<T, COUNT>(values), valid * int(sizeof(T)));
    }
}
