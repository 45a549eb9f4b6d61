// How floats enter and leave the arithmetic (spec/arithmetic.yaml), and the spec's own functions.
// Nothing here may be fused or reordered: the compiler's options see to that.
#pragma once
#include "vectors.h"

#define SIGN ((i32)0x80000000)
#define EXPONENT 0x7f800000
#define INFINITY __builtin_inff()
#define NAN BITS(NAN_F32, float)

// The dtype is not compiled in. Its branch is always predicted, and there are fewer kernels.
typedef struct {
    u8* data;
    i64 dtype;
} Floats;

INLINE i64 size_of(i64 dtype) { return dtype == FLOAT32 ? 4 : 2; }
INLINE f32v magnitude(f32v x) { return __builtin_elementwise_abs(x); }
INLINE f32v larger(f32v a, f32v b) { return a > b ? a : b; }
INLINE f32v smaller(f32v a, f32v b) { return a < b ? a : b; }
INLINE f32v clamp(f32v x, float low, float high) { return smaller(larger(x, low), high); }
INLINE f32v floored(f32v x, float floor) { return magnitude(x) < floor ? 0.0f : x; }
INLINE float floored_one(float x, float floor) { return __builtin_fabsf(x) < floor ? 0.0f : x; }
INLINE bool is_finite(float x) { return __builtin_fabsf(x) < INFINITY; }

// arithmetic.subnormals.
INLINE f32v flush(f32v x) { return (f32v)(((i32v)x & EXPONENT) == 0 ? (i32v)x & SIGN : (i32v)x); }

// As integers, magnitudes keep their order and a NaN is the largest, so an amax carries it.
INLINE i32v track_amax(i32v amax, f32v x) { return max_int(amax, (i32v)x & ~SIGN); }
INLINE float amax_of(i32v amax) { return BITS(__builtin_reduce_max(amax), float); }

// Integers in the order of the floats, with -0 below +0. It is its own inverse.
INLINE i32v ordered(i32v bits) { return bits ^ (bits >> 31 & ~SIGN); }
INLINE float largest_of(i32v keys) { return ((f32v)ordered(__builtin_reduce_max(keys)))[0]; }

// Adding this rounds a magnitude of at most 2^22 to nearest even, and leaves that integer in the
// low bits. Unlike a conversion, it is defined for every input.
#define ROUNDER 0x1.8p23f
INLINE f32v rne(f32v x) { return x + ROUNDER - ROUNDER; }
INLINE i32v rne_int(f32v x) { return (i32v)(x + ROUNDER) - BITS(ROUNDER, i32); }
INLINE i64v rne_long(f32v positive) {
    return (i64v)(CONVERT(positive, f64v) + 0x1p52) - BITS(0x1p52, i64);
}

// The conversions take and give the bits of a float, in the low end of each lane.
INLINE f32v from_f16(i32v bits) {
#if PORTABLE
    const i32v size = bits & 0x7fff, rebiased = (size << 13) + (112 << 23);
    const i32v subnormal = (i32v)(CONVERT(size, f32v) * 0x1p-24f);
    const i32v value = size < 0x400 ? subnormal : size < 0x7c00 ? rebiased : rebiased | EXPONENT;
    return (f32v)(value | (bits << 16 & SIGN));
#else
    return CONVERT((VECTOR(_Float16, LANES))CONVERT(bits, u16n), f32v);
#endif
}

INLINE i32v drop_bits_to_even(i32v bits, int dropped) {
    return (i32v)((u32v)(bits + ((1 << (dropped - 1)) - 1) + (bits >> dropped & 1)) >> dropped);
}

INLINE i32v to_f16(f32v x) {
#if PORTABLE
    const i32v normal = min_int(drop_bits_to_even((i32v)magnitude(x), 13) - (112 << 10), 0x7c00);
    const i32v size = magnitude(x) < 0x1p-14f ? rne_int(magnitude(x) * 0x1p24f) : normal;
    return size | ((i32v)x >> 16 & 0x8000);
#else
    return CONVERT((u16n)CONVERT(x, VECTOR(_Float16, LANES)), i32v);
#endif
}

// A normal E4M3 code is an f32's exponent and first three bits of mantissa, less this bias.
#define E4M3_DROPPED_BITS 20
#define E4M3_REBIAS (120 << 3)

// The codes of NaN are left to the caller.
INLINE f32v from_e4m3(i32v code) {
    const i32v size = code & 0x7f, normal = (size + E4M3_REBIAS) << E4M3_DROPPED_BITS;
    const i32v level = size < 8 ? (i32v)(CONVERT(size, f32v) * 0x1p-9f) : normal;
    return (f32v)(level | (code << 24 & SIGN));
}

INLINE f32v upcast(i32v bits, i64 dtype) {
    return dtype == FLOAT16 ? from_f16(bits) : flush((f32v)(dtype == FLOAT32 ? bits : bits << 16));
}

// arithmetic.output and arithmetic.nan.
INLINE i32v downcast(f32v x, i64 dtype) {
    if (dtype == FLOAT32) return x != x ? NAN_F32 : (i32v)flush(x);
    if (dtype == FLOAT16) return x != x ? NAN_F16 : to_f16(x);
    return x != x ? NAN_BF16 : drop_bits_to_even((i32v)flush(x), 16);
}

INLINE float round_to(float x, i64 dtype) { return upcast(downcast(x, dtype), dtype)[0]; }

// For the tail of a row. No byte past a buffer's end is touched.
OUTLINE void copy_bytes(void* to, const void* from, i64 count) {
    ROLLED for (i64 i = 0; i < count; ++i)
        ((volatile u8*)to)[i] = ((const u8*)from)[i];
}

// The elements from `at` on, of which `left` exist. Lanes past those are 0.
INLINE f32v load(Floats x, i64 at, i64 left) {
    const u8* from = x.data + at * size_of(x.dtype);
    i32v tail;
    if (__builtin_expect(left < LANES, 0)) {
        tail = 0;
        copy_bytes(&tail, from, left * size_of(x.dtype));
        from = (const u8*)&tail;
    }
    if (x.dtype == FLOAT32) return upcast(READ(i32v, from), FLOAT32);
    const i32v bits = CONVERT(READ(u16n, from), i32v);
    return x.dtype == FLOAT16 ? upcast(bits, FLOAT16) : upcast(bits, BFLOAT16);
}

INLINE void store(Floats out, i64 at, i64 left, f32v y) {
    i32v tail;
    u8 *target = out.data + at * size_of(out.dtype), *to = left < LANES ? (u8*)&tail : target;
    if (out.dtype == FLOAT32)
        WRITE(to, downcast(y, FLOAT32));
    else
        WRITE(to, CONVERT(downcast(y, out.dtype == FLOAT16 ? FLOAT16 : BFLOAT16), u16n));
    if (__builtin_expect(left < LANES, 0)) copy_bytes(target, &tail, left * size_of(out.dtype));
}

INLINE i32 bits_at(const u8* from, i64 dtype) {
    return dtype == FLOAT32 ? READ(i32, from) : READ(u16, from);
}

INLINE float load_one(Floats x, i64 at) {
    return upcast(bits_at(x.data + at * size_of(x.dtype), x.dtype), x.dtype)[0];
}

INLINE void store_one(Floats out, i64 at, float y) {
    const i32 bits = downcast(y, out.dtype)[0];
    if (out.dtype == FLOAT32)
        WRITE(out.data + 4 * at, bits);
    else
        WRITE(out.data + 2 * at, (u16)bits);
}

INLINE f32v times_power(f32v normal, i32v power) { return (f32v)((i32v)normal + (power << 23)); }

// arithmetic.exp2, for z from -125 to 125.
INLINE f32v exp2_of(f32v z) {
    const f32v f = z - rne(z);
    const f32v p = ((((EXP2_0 * f + EXP2_1) * f + EXP2_2) * f + EXP2_3) * f + EXP2_4) * f + EXP2_5;
    return times_power(p, rne_int(z));
}

// arithmetic.log.
INLINE float log_of(float s) {
    const i32 e = (BITS(s, i32) - BITS(ROOT_HALF, i32)) >> 23;
    const float m = times_power(s, -e)[0], t = (m - 1.0f) / (m + 1.0f), u = t * t;
    return (float)e * LN_2 + t * ((((LOG_0 * u + LOG_1) * u + LOG_2) * u + LOG_3) * u + LOG_4);
}
