// What the quantize kernels share: reading a run of x, reducing over threads, and the encoders.
//
// Subnormal inputs need no flushing here. Beside an amax above the block floor they are too small
// to move a code or a scale, and below it the block is a zero block.
#pragma once
#include "fields.cuh"
#include "scales.cuh"

static_assert(X_FILL == 0, "load_chunk fills with zeros");

// x as lines of elements. With `wrap`, one line runs through the rows of a matrix that wide.
struct Matrix {
    const u8* data;
    i64 lines, line_elems, row_stride, column_stride, wrap;
};

// A thread's RUN consecutive elements, from `first` in `line`. Gives how many exist.
DEVICE int load_run(float (&x)[RUN], const Matrix& m, i64 line, i64 first) {
    const int valid = line < m.lines ? valid_items(first, m.line_elems, RUN) : 0;
    if constexpr (!STRIDED) {
        const u8* from = m.data + (line * m.row_stride + first) * sizeof(X);
        const auto chunk = load_chunk<RUN * sizeof(X)>(from, valid * sizeof(X));
#pragma unroll
        for (int i = 0; i < RUN; ++i) x[i] = widen<X>(chunk.template get<8 * sizeof(X)>(i));
    } else {
        i64 row = m.wrap ? first / m.wrap : line, column = m.wrap ? first % m.wrap : first;
#pragma unroll
        for (int i = 0; i < RUN; ++i) {
            const i64 index = row * m.row_stride + column * m.column_stride;
            x[i] = widen<X>(i < valid ? load_bits<X>(m.data, index) : X_FILL);
            if (++column == m.wrap) ++row, column = 0;
        }
    }
    return valid;
}

DEVICE u32 largest_magnitude(const float (&x)[RUN]) {
    u32 largest = 0;
#pragma unroll
    for (int i = 0; i < RUN; ++i) largest = larger(largest, magnitude_bits(x[i]));
    return largest;
}

// Combines the values of COUNT threads that are STRIDE apart, and gives all of them the result.
// Every thread of the block must call it. `combine` is exact, so the order does not matter.
template <int COUNT, int STRIDE, class T, class Combine> DEVICE T reduce(T value, Combine combine) {
#pragma unroll
    for (int step = STRIDE; step < smaller(COUNT * STRIDE, WARP); step *= 2) {
        value = combine(value, __shfl_xor_sync(ALL_LANES, value, step));
    }
    if constexpr (COUNT * STRIDE > WARP) {
        __shared__ T shared[THREADS];
        __syncthreads();  // An earlier call may still be reading.
        shared[threadIdx.x] = value;
        __syncthreads();
#pragma unroll
        for (int step = WARP; step < COUNT * STRIDE; step += WARP) {
            value = combine(value, shared[threadIdx.x ^ step]);
        }
    }
    return value;
}

template <int COUNT, int STRIDE> DEVICE float reduce_amax(u32 largest) {
    return __uint_as_float(
        reduce<COUNT, STRIDE>(largest, [](u32 a, u32 b) { return larger(a, b); }));
}

// arithmetic.reciprocal: gives 1/amax, and scales x down with amax where that would be subnormal.
DEVICE float prescaled_reciprocal(float (&x)[RUN], float amax) {
    if (amax > RECIPROCAL_CEILING) {
        amax *= RECIPROCAL_PRESCALE;
#pragma unroll
        for (int i = 0; i < RUN; ++i) x[i] *= RECIPROCAL_PRESCALE;
    }
    return 1.0f / amax;
}

// Counts the thresholds below a value with one comparison, by the cells of `samebits.codebook`.
// There are as many cells as lanes, so a warp holds the tables, and a shuffle looks them up.
DEVICE void encode_codebook(int (&codes)[RUN], float (&x)[RUN], float amax) {
    const float threshold = __uint_as_float(CELL_THRESHOLDS[threadIdx.x % WARP]);
    const u32 both_codes = CELL_CODES[threadIdx.x % WARP];
#pragma unroll
    for (int i = 0; i < RUN; ++i) {
        // From the input, since the product may underflow.
        codes[i] = SIGN_CODE && x[i] <= -SMALLEST_NORMAL ? SIGN_CODE : 0;
    }
    const float reciprocal = prescaled_reciprocal(x, amax);
#pragma unroll
    for (int i = 0; i < RUN; ++i) {
        const float normalized = (SIGN_CODE ? fabsf(x[i]) : x[i]) * reciprocal;
        // A shuffle takes its lane modulo 32, which drops the bits of the rounder.
        const int cell = __float_as_int(normalized * CELL_SCALE + (ROUNDER + WARP / 2));
        const u32 both = __shfl_sync(ALL_LANES, both_codes, cell);
        codes[i] |= normalized > __shfl_sync(ALL_LANES, threshold, cell) ? both >> 8 : both & 0xff;
    }
}

// By the entries of `samebits.codebook.ranks`. The few that ordinary data needs stay in L1.
DEVICE void encode_nearest(int (&codes)[RUN], float (&x)[RUN], float amax) {
    const float reciprocal = prescaled_reciprocal(x, amax);
#pragma unroll
    for (int i = 0; i < RUN; ++i) {
        const float lowest = __uint_as_float(FIRST_RANK << RANK_SHIFT);
        // The second bound only catches a block that is not finite.
        const u32 bits = __float_as_uint(fminf(fmaxf(fabsf(x[i]) * reciprocal, lowest), 1.0f));
        const int steps = (RANKS[(bits >> RANK_SHIFT) - FIRST_RANK] + bits) >> RANK_SHIFT;
        codes[i] = x[i] < 0.0f ? larger(ZERO_CODE - steps, 0) : ZERO_CODE + steps;
    }
}

DEVICE float minifloat_scale(float amax) {
    if (amax < BLOCK_FLOOR) return ZERO_BLOCK_SCALE;
    if constexpr (!UE8M0_SCALES) return amax / LARGEST_LEVEL;
    const u32 exponent = (__float_as_uint(amax) + SCALE_CARRY) & EXPONENT;
    return __uint_as_float(exponent - (LARGEST_LEVEL_LOG2 << 23));
}

// quantize.minifloat. A float 2^DROPPED times as large has the level's last bit as its own, so
// adding one rounds, and leaves the count of such bits at the low end.
DEVICE void encode_minifloat(int (&codes)[RUN], const float (&x)[RUN], float scale) {
    constexpr int DROPPED = 23 - MANTISSA_BITS;
    const u32 lowest = __float_as_uint(SMALLEST_NORMAL_LEVEL);
    const float exact_reciprocal = __uint_as_float((254 << 23) - __float_as_uint(scale));
#pragma unroll
    for (int i = 0; i < RUN; ++i) {
        const float scaled = UE8M0_SCALES ? fabsf(x[i]) * exact_reciprocal : fabsf(x[i]) / scale;
        const float magnitude = fminf(scaled, LARGEST_LEVEL);
        const u32 exponent = larger(__float_as_uint(magnitude) & EXPONENT, lowest);
        const u32 sum = __float_as_uint(magnitude + __uint_as_float(exponent + (DROPPED << 23)));
        const u32 code = (sum + ((exponent - lowest) >> DROPPED)) & (SIGN_CODE - 1);
        codes[i] = code | (__float_as_int(x[i]) < 0 ? SIGN_CODE : 0);
    }
}

// The bits that a scale is stored as, and the value that those have.
DEVICE u32 scale_bits(float scale) {
    return UE8M0_SCALES ? __float_as_uint(scale) >> 23 : narrow<Scale::Value>(scale);
}
DEVICE float as_stored(float scale) { return widen_scale<Scale>(scale_bits(scale)); }

// Before it is rounded to its field.
DEVICE float symmetric_scale(float amax) {
    if (amax < BLOCK_FLOOR) return ZERO_BLOCK_SCALE;
    return STORES_AMAX ? amax : amax / LIMIT;
}

// Needs no clamp: three roundings cannot carry |x| <= amax as far as LIMIT + 1/2.
DEVICE void encode_symmetric(int (&codes)[RUN], float (&x)[RUN], float amax) {
    const float multiplier = MULTIPLIER == Multiplier::limit_over_amax ? LIMIT / amax
                             : MULTIPLIER == Multiplier::inverse_step
                                 ? 1.0f / (amax / LIMIT)
                                 : prescaled_reciprocal(x, amax) * LIMIT;
#pragma unroll
    for (int i = 0; i < RUN; ++i) {
        // Setting the last bit moves a tie outward, and carries no other value across one.
        codes[i] = nearest_integer(__uint_as_float(__float_as_uint(x[i] * multiplier) | TIES_AWAY));
    }
}

DEVICE void encode_range(int (&codes)[RUN], const float (&x)[RUN], float scale, int zero_point) {
    // A product with the reciprocal is within 2^-17 of a quotient below 32. It rounds to the same
    // integer unless it is nearly a tie, and only then is the division needed.
    constexpr float NEARLY_HALF = 0.5f - 0x1p-12f;
    const float reciprocal = 1.0f / scale;
#pragma unroll
    for (int i = 0; i < RUN; ++i) {
        float steps = x[i] * reciprocal;
        if (fabsf(steps - ((steps + ROUNDER) - ROUNDER)) > NEARLY_HALF) steps = x[i] / scale;
        codes[i] = smaller(larger(nearest_integer(steps) + zero_point, 0), LARGEST_CODE);
    }
}
