// The float steps of attention.score, attention.tile and attention.order.
#pragma once
#include "sequences.cuh"

// A lane has 16 neighbouring elements of each 64 of a head.
constexpr int RUN = 16, HEAD_RUNS = ceil_div(HEAD, 4 * RUN);

// dq', or NaN for a head that is not finite.
DEVICE float score_factor(const Arguments& a, Quantizer q) {
    const float dq = floored(q.step * __uint_as_float(a.factor_bits), PAGED_ATTENTION_FACTOR_FLOOR);
    return q.counts_as_finite() ? dq : __uint_as_float(NAN_F32);
}

// The sums of the products of high bytes and of low ones, as one.
DEVICE float joined(int high, int low) { return float(high + (low >> 8)); }

// Gives p, and adds it to l. An unseen key has the least p, which adds 0.
DEVICE float probability(float s, float m, int& l) {
    const float p =
        power_of_two(fmaxf(s - m, PAGED_ATTENTION_LEAST_POWER), PAGED_ATTENTION_POLYNOMIAL_0,
                     PAGED_ATTENTION_POLYNOMIAL_1, PAGED_ATTENTION_POLYNOMIAL_2, 1.0f);
    // Floats this large have steps of 1 / sum_unit.
    constexpr float TO_UNITS = ROUNDER / PAGED_ATTENTION_SUM_UNIT;
    l += __float_as_uint(p + TO_UNITS) - __float_as_uint(TO_UNITS);
    return p;
}

// From the bits of the largest u. A NaN here spreads to the row's results (attention.non_finite).
DEVICE float top_of(u32 most, float dq) {
    return __uint_as_float(most < EXPONENT && dq == dq ? most & EXPONENT : NAN_F32);
}

// Four u as the unsigned bytes of their weights. The sums have steps of top / weight_unit.
DEVICE void split_weights(u32& high, u32& low, const float* u, float top) {
    const float to_units = top * (ROUNDER / PAGED_ATTENTION_WEIGHT_UNIT);
    u32 words[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i] = __float_as_uint(u[i] + to_units);
    split_bytes(high, low, words);
}

// attention.order, for one head of one query.
struct Running {
    float largest = MINUS_INFINITY, weight = 0.0f, kept = 1.0f, factor = 0.0f;

    DEVICE static float decay(float power) {
        return power >= PAGED_ATTENTION_LEAST_DECAY
                   ? __uint_as_float(nearest_integer(power) + 127 << 23)
                   : 0.0f;
    }

    // Then `add` takes each of the tile's pv. A tile without a visible key has l = top = 0 and m =
    // -inf, and so changes nothing.
    DEVICE void start_tile(TileTerms tile) {
        const float next = fmaxf(largest, tile.m), own = decay(tile.m - next);
        kept = decay(largest - next), largest = next;
        weight = weight * kept + tile.l * own;
        factor = floored(tile.top * (256 / PAGED_ATTENTION_WEIGHT_UNIT) * own,
                         PAGED_ATTENTION_TERM_FLOOR);
    }
    // The factor is a power of two.
    DEVICE void add(float& total, float pv) const {
        total = add_exact_product(total * kept, pv, factor);
    }

    // What turns a total into a result. A row of no sequence has totals of +0, and stays so.
    DEVICE float scale(const Arguments& a, const Job& job) const {
        return job.is_padding(a) ? 0.0f : PAGED_ATTENTION_SUM_UNIT / weight;
    }
};

template <int COUNT> DEVICE void store_results(u8* to, const float* totals, float scale) {
    float y[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; ++i) y[i] = floored(totals[i], PAGED_ATTENTION_TERM_FLOOR) * scale;
    store_run<X>(to, y, COUNT);
}

// The same as mma_16x8x32 on any GPU. Either side's bytes may be unsigned.
template <class Left, class Right>
DEVICE void multiply(int (&sums)[4], const u32 (&a)[4], const Chunk<RUN>& run, int dot) {
    const u32 b[2] = {run.word[2 * dot], run.word[2 * dot + 1]};
    if constexpr (TENSOR_CORES && same<Left, u8>) return mma_16x8x32_unsigned(sums, a, b);
    if constexpr (TENSOR_CORES && same<Right, u8>) return mma_16x8x32_by_unsigned(sums, a, b);
    if constexpr (TENSOR_CORES) return mma_16x8x32(sums, a, b);
#pragma unroll 1
    for (int t = 0; t < 4; ++t) {
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            const u32 left = __shfl_sync(ALL_LANES, a[i / 2], threadIdx.x % WARP / 4 * 4 + t);
            const u32 right = __shfl_sync(ALL_LANES, b[i / 4], threadIdx.x % 4 * 8 + i % 2 * 4 + t);
            int& sum = sums[i % 4];
            sum = same<Left, u8>    ? dot4_unsigned(left, right, sum)
                  : same<Right, u8> ? dot4_unsigned(right, left, sum)
                                    : dot4(left, right, sum);
        }
    }
}
