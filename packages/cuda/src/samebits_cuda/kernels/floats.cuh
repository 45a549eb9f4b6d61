// How floats enter and leave a kernel (spec/arithmetic.yaml).
//
// The kernels are compiled with --fmad=false and exact division, so each operator on floats is one
// correctly rounded step, in the order written.
#pragma once
#include "memory.cuh"
#include "ptx.cuh"

constexpr u32 MAGNITUDE = 0x7fffffff, EXPONENT = 0x7f800000, LARGEST_SUBNORMAL = 0x007fffff;
constexpr float SMALLEST_NORMAL = 0x1p-126f;
#define MINUS_INFINITY __uint_as_float(0xff800000)
// In [2^23, 2^24) an f32 has no fraction, so adding 1.5 * 2^23 rounds to the nearest even integer,
// which then stands in the low bits.
constexpr float ROUNDER = 0x1.8p23f;
constexpr int ROUNDER_BITS = 0x4b400000;

template <class T>
constexpr u32 NAN_BITS = same<T, float> ? NAN_F32
                         : same<T, F16> ? NAN_F16
                                        : NAN_BF16;

DEVICE float floored(float value, float floor) { return fabsf(value) < floor ? 0.0f : value; }

// The value of a T whose bits are at the low end of `bits`. Exact.
template <class T> DEVICE float upcast(u32 bits) {
    if constexpr (same<T, F16>) return f16_to_f32(u16(bits));
    if constexpr (same<T, BF16>) return __uint_as_float(bits << 16);
    if constexpr (same<T, u8>) return float(u8(bits));
    if constexpr (same<T, i8>) return float(i8(bits));
    return __uint_as_float(bits);
}

// For values that are neither NaN nor subnormal.
template <class T> DEVICE u32 round_pair(float low, float high) {
    return same<T, F16> ? round_to_f16_pair(low, high) : round_to_bf16_pair(low, high);
}

// arithmetic.output and arithmetic.nan: the bits of a value that is not subnormal, as a T.
template <class T> DEVICE u32 downcast(float value) {
    if (value != value) return NAN_BITS<T>;
    return same<T, float> ? __float_as_uint(value) : round_pair<T>(value, 0.0f) & 0xffff;
}

// The same for a run. If it has a NaN, one is among the first WITNESSES, and so is their sum.
template <class T, int WITNESSES, int COUNT>
DEVICE Chunk<COUNT * sizeof(T)> downcast_all(const float (&values)[COUNT]) {
    Chunk<COUNT * sizeof(T)> chunk{};
#if __CUDA_ARCH__ >= 900
    // Rounding makes every NaN the largest int16, and no number lies above the spec's NaN.
    if constexpr (!same<T, float>) {
#pragma unroll
        for (int i = 0; i < COUNT / 2; ++i)
            chunk.word[i] = smaller_pair(round_pair<T>(values[2 * i], values[2 * i + 1]),
                                         NAN_BITS<T> * 0x10001);
        return chunk;
    }
#endif
    float witness = values[0];
#pragma unroll
    for (int i = 1; i < WITNESSES; ++i) witness += values[i];
    if (same<T, float> || witness != witness) {
#pragma unroll
        for (int i = 0; i < COUNT; ++i)
            chunk.template put<8 * sizeof(T)>(i, downcast<T>(values[i]));
    } else {
#pragma unroll
        for (int i = 0; i < COUNT / 2; ++i)
            chunk.word[i] = round_pair<T>(values[2 * i], values[2 * i + 1]);
    }
    return chunk;
}

template <class T> DEVICE float round_to(float value) { return upcast<T>(downcast<T>(value)); }

// Magnitudes order like their bits, with NaN on top, where a float maximum would drop it.
DEVICE u32 magnitude_bits(float value) { return __float_as_uint(value) & MAGNITUDE; }

DEVICE bool is_finite(float value) { return magnitude_bits(value) < EXPONENT; }

// Keeps the sign.
DEVICE float zero_below(float value, float floor) {
    return fabsf(value) < floor ? __uint_as_float(__float_as_uint(value) & ~MAGNITUDE) : value;
}

// arithmetic.subnormals.
DEVICE float flush(float value) { return zero_below(value, SMALLEST_NORMAL); }

// Two additions are cheaper than a test of the exponent. They also turn -0 into +0.
DEVICE float nan_unless_finite(float value) { return value + (value - value); }

// matmul.floor.
DEVICE float read_factor(float factor) {
    return nan_unless_finite(fabsf(factor) < FACTOR_FLOOR ? 0.0f : factor);
}

// rne(), for magnitudes below 2^22.
DEVICE int nearest_integer(float value) { return __float_as_int(value + ROUNDER) - ROUNDER_BITS; }
