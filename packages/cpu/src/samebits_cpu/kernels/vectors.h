// Vectors of the instruction set's width, and the few steps that need its own instructions.
// Everything else is written once, with clang's vector extensions.
#pragma once

#define INLINE static inline __attribute__((always_inline))
#define OUTLINE static __attribute__((noinline, unused))
#define PRAGMA(text) _Pragma(#text)
#define UNROLL PRAGMA(clang loop unroll(full))
#define UNROLL_BY(n) PRAGMA(clang loop unroll_count(n))
#define ROLLED PRAGMA(clang loop unroll(disable))
#define EACH(i, n) UNROLL for (int i = 0; i < (n); ++i)
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define VECTOR(type, lanes) type __attribute__((ext_vector_type(lanes)))
#define CONVERT(value, type) __builtin_convertvector(value, type)
#define BITS(value, type) __builtin_bit_cast(type, value)

// A kernel takes its arguments, each of 8 bytes, and works on its items from `first` up to `end`.
#ifdef _WIN32
#define EXPORT __declspec(dllexport)
int DllMainCRTStartup(void) { return 1; }  // There is no C library to start.
#else
#define EXPORT __attribute__((visibility("default")))
#endif
#define KERNEL(name, Arguments) EXPORT void name(const Arguments* a, i64 first, i64 end)

typedef signed char i8;
typedef unsigned char u8;
typedef short i16;
typedef unsigned short u16;
typedef int i32;
typedef unsigned u32;
typedef long long i64;
typedef unsigned long long u64;

// With vector instructions beyond the portable ones.
#define X86 (AVX2 || AVX512)

// LANES is the number of 32-bit lanes.
typedef VECTOR(float, LANES) f32v;
typedef VECTOR(i32, LANES) i32v;
typedef VECTOR(u32, LANES) u32v;
typedef VECTOR(i64, LANES) i64v;
typedef VECTOR(double, LANES) f64v;
typedef VECTOR(i16, 2 * LANES) i16v;
typedef VECTOR(u16, 2 * LANES) u16v;
typedef VECTOR(char, 4 * LANES) i8v;
// One narrow value for each 32-bit lane.
typedef VECTOR(u16, LANES) u16n;
typedef VECTOR(u8, LANES) u8n;
typedef VECTOR(i32, 4) i32x4;

// No buffer is taken to be aligned.
#define READ(type, from)                                \
    ({                                                  \
        type read_;                                     \
        __builtin_memcpy(&read_, (from), sizeof read_); \
        read_;                                          \
    })
#define WRITE(to, value)                                    \
    ({                                                      \
        const __auto_type written_ = (value);               \
        __builtin_memcpy((to), &written_, sizeof written_); \
    })

INLINE i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }
INLINE i32v max_int(i32v a, i32v b) { return __builtin_elementwise_max(a, b); }
INLINE i32v min_int(i32v a, i32v b) { return __builtin_elementwise_min(a, b); }

INLINE i32v lane_index(void) {
    i32v index;
    EACH(lane, LANES) index[lane] = lane;
    return index;
}

// A quad is four int8 values in one lane. This gives every lane the quad at `from`.
INLINE i32v broadcast_quad(const i8* from) { return (i32v)READ(i32, from); }

// Lane j of the four results gets the 16 bytes at j / 2 * pair_pitch + j % 2 * odd_pitch. The loads
// put rows into 128-bit parts, so that only the cheap shuffles within those parts are left.
INLINE void transpose_pairs(const void* from, i64 pair_pitch, i64 odd_pitch, i32v words[4]) {
    i32v rows[4], pairs[4];
    EACH(i, 4) {
        const u8* row = (const u8*)from + i / 2 * pair_pitch + i % 2 * odd_pitch;
#define PART(p) READ(i32x4, row + 2 * (p) * pair_pitch)
#define JOIN(p) __builtin_shufflevector(PART(p), PART(p + 1), 0, 1, 2, 3, 4, 5, 6, 7)
#if LANES == 4
        rows[i] = PART(0);
#define IN_PARTS(f) f(0)
#elif LANES == 8
        rows[i] = JOIN(0);
#define IN_PARTS(f) f(0), f(4)
#else
        rows[i] = __builtin_shufflevector(JOIN(0), JOIN(2), 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11,
                                          12, 13, 14, 15);
#define IN_PARTS(f) f(0), f(4), f(8), f(12)
#endif
    }
#define LOW_WORDS(p) p, p + LANES, p + 1, p + 1 + LANES
#define HIGH_WORDS(p) LOW_WORDS(p + 2)
#define LOW_PAIRS(p) p, p + 1, p + LANES, p + 1 + LANES
#define HIGH_PAIRS(p) LOW_PAIRS(p + 2)
    EACH(i, 2) {
        pairs[i] = __builtin_shufflevector(rows[2 * i], rows[2 * i + 1], IN_PARTS(LOW_WORDS));
        pairs[i + 2] = __builtin_shufflevector(rows[2 * i], rows[2 * i + 1], IN_PARTS(HIGH_WORDS));
    }
    EACH(i, 2) {
        const i32v upper = pairs[2 * i], lower = pairs[2 * i + 1];
        words[2 * i] = __builtin_shufflevector(upper, lower, IN_PARTS(LOW_PAIRS));
        words[2 * i + 1] = __builtin_shufflevector(upper, lower, IN_PARTS(HIGH_PAIRS));
    }
}

// Lane j gets the 16 bytes of row j.
INLINE void transpose(const void* from, i64 pitch, i32v words[4]) {
    transpose_pairs(from, 2 * pitch, pitch, words);
}

// Each byte of `index` picks one of the same 128-bit part of `entries`, or 0 if it is negative.
// Given the builtin and a constant index, clang makes up to four instructions of this one.
INLINE i32v pick_bytes(i32v entries, i8v index) {
    i8v picked;
#if X86
    __asm__("vpshufb %2, %1, %0" : "=v"(picked) : "v"(entries), "v"(index));
#elif NEON
    __asm__("tbl %0.16b, {%1.16b}, %2.16b" : "=w"(picked) : "w"(entries), "w"(index));
#else
    EACH(i, 4 * LANES) picked[i] = (i8)index[i] < 0 ? 0 : ((i8v)entries)[index[i]];
#endif
    return (i32v)picked;
}

// Each byte of `index`, below 16, is replaced by that entry of `table`.
INLINE i32v lookup(const i8 table[16], i32v index) {
    i8v entries;
    EACH(i, 4 * LANES) entries[i] = table[i % 16];
    return pick_bytes((i32v)entries, (i8v)index);
}

// VNNI multiplies unsigned bytes by signed ones. So a dot product's w is its value plus W_BIAS, and
// the caller takes W_BIAS times the sum of x from the result.
#define W_BIAS (AVX512 ? 128 : 0)
#define W_BIASES ((i32)(W_BIAS * 0x01010101u))

// Adds the dot product of the two 16-bit halves in each lane.
INLINE i32v dot_halves(i32v sum, i16v a, i16v b) {
#if AVX512
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#elif AVX2
    return sum + __builtin_ia32_pmaddwd256(a, b);
#else
    typedef VECTOR(i32, 2 * LANES) Wide;
    const Wide products = CONVERT(a, Wide) * CONVERT(b, Wide);
    return sum + products.even + products.odd;
#endif
}

#if X86
// (level * r + 128) >> 8, for the signed level in the low or the high byte of each half.
INLINE i16v scale_bytes(i32v levels, bool high, i16v r) {
    i16v wide;  // 128 times the level, since the rounded product drops 15 bits.
    __asm__("vpmaddubsw %2, %1, %0" : "=v"(wide) : "v"((u16v)(u16)(128 << 8 * high)), "v"(levels));
    __asm__("vpmulhrsw %1, %0, %0" : "+v"(wide) : "v"(r));
    return wide;
}
#endif

// Adds the dot product of the quads in each lane. It wraps, and never saturates.
INLINE i32v dot(i32v sum, i32v w, i32v x) {
#if AVX512
    // The builtin's types differ between versions of clang.
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x));
    return sum;
#elif NEON
    __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(w), "w"(x));
    return sum;
#else
    const i16v ws = (i16v)w, xs = (i16v)x;
    return dot_halves(dot_halves(sum, ws << 8 >> 8, xs << 8 >> 8), ws >> 8, xs >> 8);
#endif
}

// The same for a w without -128, which AVX2 can negate. Its 16-bit sums of two then do not
// saturate.
INLINE i32v dot_symmetric(i32v sum, i32v w, i32v x) {
#if AVX2
    const i8v signed_w = __builtin_ia32_psignb256((i8v)w, (i8v)x);
    const i16v pairs = __builtin_ia32_pmaddubsw256(__builtin_elementwise_abs((i8v)x), signed_w);
    return dot_halves(sum, pairs, 1);
#else
    return dot(sum, w, x);
#endif
}
