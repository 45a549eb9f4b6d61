// The encoders that take the elements of a block in any order, a run at a time.
//
// Subnormal inputs need no flushing here. Beside an amax above the block floor they are too small
// to move a code or a scale, and below it the block is a zero block.
#pragma once
#include "runs.cuh"
#include "scales.cuh"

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
        // From the input, since the product may underflow. This sum is negative just if x is normal
        // and negative, and is cheaper than a comparison.
        codes[i] = __float_as_int(x[i] + __uint_as_float(LARGEST_SUBNORMAL)) >> 31 & SIGN_CODE;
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
    // A zero block's reciprocal could lead past the entries. The maximum below drops any NaN.
    const float reciprocal = amax < BLOCK_FLOOR ? 0.0f : prescaled_reciprocal(x, amax);
#pragma unroll
    for (int i = 0; i < RUN; ++i) {
        const float lowest = __uint_as_float(FIRST_RANK << RANK_SHIFT);
        const u32 bits = __float_as_uint(fmaxf(fabsf(x[i]) * reciprocal, lowest));
        const int steps = (RANKS[(bits >> RANK_SHIFT) - FIRST_RANK] + bits) >> RANK_SHIFT;
        const int negative = __float_as_int(x[i]) >> 31;
        codes[i] = larger(steps * (2 * negative + 1) + ZERO_CODE, 0);
    }
}

DEVICE float minifloat_scale(float amax) {
    if (amax < BLOCK_FLOOR) return ZERO_BLOCK_SCALE;
    if constexpr (!UE8M0_SCALES) return amax / LARGEST_LEVEL;
    const u32 exponent = (__float_as_uint(amax) + SCALE_CARRY) & EXPONENT;
    return __uint_as_float(exponent - (LARGEST_LEVEL_LOG2 << 23));
}

// quantize.minifloat, of x / scale. A float 2^DROPPED times as large has the level's last bit as
// its own, so adding one rounds, and leaves the count of such bits at the low end.
DEVICE int minifloat_code(float scaled) {
    constexpr int DROPPED = 23 - MANTISSA_BITS;
    const u32 lowest = __float_as_uint(SMALLEST_NORMAL_LEVEL);
    const float magnitude = fminf(fabsf(scaled), LARGEST_LEVEL);
    const u32 exponent = larger(__float_as_uint(magnitude) & EXPONENT, lowest);
    const u32 sum = __float_as_uint(magnitude + __uint_as_float(exponent + (DROPPED << 23)));
    const u32 code = (sum + (exponent >> DROPPED) - (lowest >> DROPPED)) & (SIGN_CODE - 1);
    return code | (__float_as_int(scaled) >> 31 & SIGN_CODE);
}

DEVICE void encode_minifloat(int (&codes)[RUN], const float (&x)[RUN], float scale) {
    constexpr bool IN_HARDWARE =
        __CUDA_ARCH__ >= 890 && MANTISSA_BITS == 3 && LARGEST_LEVEL == 448.0f && SIGN_CODE == 0x80;
    if constexpr (UE8M0_SCALES) {
        const float exact_reciprocal = __uint_as_float((254 << 23) - __float_as_uint(scale));
#pragma unroll
        for (int i = 0; i < RUN; ++i) codes[i] = minifloat_code(x[i] * exact_reciprocal);
    } else if constexpr (IN_HARDWARE) {
        // The quotient lies between the products with these. Mostly both give one code, and no
        // division is needed.
        const float below = (1.0f - 0x1p-21f) / scale, above = (1.0f + 0x1p-21f) / scale;
#pragma unroll
        for (int i = 0; i < RUN; i += 2) {
            u32 pair = round_to_e4m3_pair(x[i] * below, x[i + 1] * below);
            if (pair != round_to_e4m3_pair(x[i] * above, x[i + 1] * above))
                pair = round_to_e4m3_pair(x[i] / scale, x[i + 1] / scale);
            codes[i] = pair, codes[i + 1] = pair >> 8;
        }
    } else {
#pragma unroll
        for (int i = 0; i < RUN; ++i) codes[i] = minifloat_code(x[i] / scale);
    }
}

// The bits that a scale is stored as, and the value that those have.
DEVICE u32 scale_bits(float scale) {
    return UE8M0_SCALES ? __float_as_uint(scale) >> 23 : downcast<Scale::Value>(scale);
}
DEVICE float as_stored(float scale) { return upcast_scale<Scale>(scale_bits(scale)); }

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
    constexpr float NEARLY_HALF = 0.5f - 0x1p-16f;
    const float reciprocal = 1.0f / scale;
#pragma unroll
    for (int first = 0; first < RUN; first += 4) {
        float rounded[4], furthest = 0.0f;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const float steps = x[first + i] * reciprocal;
            rounded[i] = steps + ROUNDER;
            furthest = fmaxf(furthest, fabsf(steps - (rounded[i] - ROUNDER)));
        }
        if (furthest > NEARLY_HALF) {
#pragma unroll
            for (int i = 0; i < 4; ++i) rounded[i] = x[first + i] / scale + ROUNDER;
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const int code = __float_as_int(rounded[i]) + (zero_point - ROUNDER_BITS);
            codes[first + i] = larger(smaller(code, LARGEST_CODE), 0);
        }
    }
}
