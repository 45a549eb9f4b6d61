// attention.score and attention.tile, by a warp, for 16 rows and one tile of keys.
#pragma once
#include "attention_stages.cuh"

// The same as mma_16x8x32 on any card. With UNSIGNED, the bytes of `a` are.
template <bool UNSIGNED>
DEVICE void multiply(int (&sums)[4], const u32 (&a)[4], const Chunk<RUN>& run, int dot) {
    const u32 b[2] = {run.word[2 * dot], run.word[2 * dot + 1]};
    if constexpr (TENSOR_CORES)
        return UNSIGNED ? mma_16x8x32_unsigned(sums, a, b) : mma_16x8x32(sums, a, b);
#pragma unroll 1
    for (int t = 0; t < 4 && !TENSOR_CORES; ++t) {
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            const u32 left = __shfl_sync(ALL_LANES, a[i / 2], threadIdx.x % WARP / 4 * 4 + t);
            const u32 right = __shfl_sync(ALL_LANES, b[i / 4], threadIdx.x % 4 * 8 + i % 2 * 4 + t);
            sums[i % 4] =
                UNSIGNED ? dot4_unsigned(left, right, sums[i % 4]) : dot4(left, right, sums[i % 4]);
        }
    }
}

struct Queries {
    u32 high[2 * HEAD_RUNS][4], low[2 * HEAD_RUNS][4];  // The left operand of each dot.
    float dq[2];
    bool finite[2];

    DEVICE void load(const u8* head, int half, float score_factor) {
        float x[HEAD_RUNS * RUN];
#pragma unroll
        for (int run = 0; run < HEAD_RUNS; ++run) {
            const int column = (4 * run + threadIdx.x % 4) * RUN;
            load_run<X>((float (&)[RUN])x[run * RUN], head + column * sizeof(X), HEAD - column);
        }
        const Quantizer quantizer = Quantizer::of<4>(x);
        finite[half] = quantizer.counts_as_finite();
        dq[half] = floored(quantizer.step * score_factor, PAGED_ATTENTION_FACTOR_FLOOR);
#pragma unroll
        for (int i = 0; i < 4 * HEAD_RUNS; ++i)
            quantizer.split(high[i / 2][i % 2 * 2 + half], low[i / 2][i % 2 * 2 + half], x + 4 * i);
    }
};

// The lane has rows g and g + 8, and its runs of keys.
struct Tile {
    int first_position;
    bool whole;  // Whether every row of the warp sees every key, so that nothing needs a mask.
    float s[2][KEY_RUNS * RUN];                       // The scores, and later u.
    u32 high[2 * KEY_RUNS][4], low[2 * KEY_RUNS][4];  // The bytes of the weights of the values.

    // Past the head's end, q is zeros, and so the keys may be anything.
    DEVICE void score(const Stage& stage, int run, const Queries& q) {
        const auto dk = stage.steps[0][threadIdx.x % 4];
#pragma unroll
        for (int j = 0; j < RUN / 2; ++j) {
            int main[4] = {}, cross[4] = {};
#pragma unroll
            for (int part = 0; part < HEAD_RUNS; ++part) {
                const auto kh = stage.keys[j][part][0][threadIdx.x % WARP],
                           kl = stage.keys[j][part][1][threadIdx.x % WARP];
#pragma unroll
                for (int dot = 0; dot < 2; ++dot) {
                    multiply<false>(cross, q.high[2 * part + dot], kl, dot);
                    multiply<false>(main, q.high[2 * part + dot], kh, dot);
                    multiply<false>(cross, q.low[2 * part + dot], kh, dot);
                }
            }
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                const int half = i / 2, key = 2 * j + i % 2;
                s[half][run * RUN + key] =
                    (float(main[i] + (cross[i] >> 8)) * __uint_as_float(dk.word[key])) * q.dq[half];
            }
        }
    }

    DEVICE void mask(int half, Span span, float fill) {
        if (whole) return;
#pragma unroll
        for (int i = 0; i < KEY_RUNS * RUN; ++i) {
            const int position = first_position + (i / RUN * 4 + threadIdx.x % 4) * RUN + i % RUN;
            if (position < span.first || position > span.last) s[half][i] = fill;
        }
    }

    DEVICE TileTerms weigh(const Stage& stage, int half, Span span) {
        mask(half, span, MINUS_INFINITY);
        float m = MINUS_INFINITY;
#pragma unroll
        for (int i = 0; i < KEY_RUNS * RUN; ++i) m = fmaxf(m, s[half][i]);
        m = ceilf(reduce<4>(m, [](float x, float y) { return fmaxf(x, y); }));
        int l = 0;
#pragma unroll
        for (int run = 0; run < KEY_RUNS; ++run) {
            const auto dv = stage.steps[run][threadIdx.x % 4];
#pragma unroll
            for (int i = 0; i < RUN; ++i) {
                float& each = s[half][run * RUN + i];
                const float p = power_of_two(
                    fmaxf(each - m, PAGED_ATTENTION_LEAST_POWER), PAGED_ATTENTION_POLYNOMIAL_0,
                    PAGED_ATTENTION_POLYNOMIAL_1, PAGED_ATTENTION_POLYNOMIAL_2, 1.0f);
                // Floats this large have steps of 1 / sum_unit. An unseen key has the least p,
                // which rounds to 0.
                constexpr float TO_UNITS = ROUNDER / PAGED_ATTENTION_SUM_UNIT;
                l += __float_as_int(p + TO_UNITS) - __float_as_int(TO_UNITS);
                each = p * __uint_as_float(dv.word[i]);
            }
        }
        mask(half, span, 0.0f);
        u32 most = 0;
#pragma unroll
        for (int i = 0; i < KEY_RUNS * RUN; ++i) most = larger(most, __float_as_uint(s[half][i]));
        most = reduce<4>(most, [](u32 x, u32 y) { return larger(x, y); });
        // Likewise, this sum has steps of top / weight_unit.
        const float top = __uint_as_float(most < EXPONENT ? most & EXPONENT : NAN_F32);
        const float to_units = top * (ROUNDER / PAGED_ATTENTION_WEIGHT_UNIT);
#pragma unroll
        for (int i = 0; i < 4 * KEY_RUNS; ++i) {
            u32 words[4];
#pragma unroll
            for (int j = 0; j < 4; ++j) words[j] = __float_as_uint(s[half][4 * i + j] + to_units);
            const u32 first = pick_bytes(words[0], words[1], 0x5140),
                      second = pick_bytes(words[2], words[3], 0x5140);
            low[i / 2][i % 2 * 2 + half] = pick_bytes(first, second, 0x5410);
            high[i / 2][i % 2 * 2 + half] = pick_bytes(first, second, 0x7632);
        }
        return {m, float(reduce<4>(l, [](int x, int y) { return x + y; })), top};
    }

    // `visit` gets the pv of elements 8j + 2t and 8j + 2t + 1, for either row.
    template <class Visit> DEVICE void each_pv(const Stage& stage, Visit visit) const {
#pragma unroll
        for (int j = 0; j < HEAD / 8; ++j) {
            int of_high[4] = {}, of_low[4] = {128, 128, 128, 128};
#pragma unroll
            for (int run = 0; run < KEY_RUNS; ++run) {
                const auto v = stage.values[j][run][threadIdx.x % WARP];
#pragma unroll
                for (int dot = 0; dot < 2; ++dot) {
                    multiply<true>(of_high, high[2 * run + dot], v, dot);
                    multiply<true>(of_low, low[2 * run + dot], v, dot);
                }
            }
#pragma unroll
            for (int i = 0; i < 4; ++i)
                visit(i / 2, 2 * j + i % 2, float(of_high[i] + (of_low[i] >> 8)));
        }
    }
};
