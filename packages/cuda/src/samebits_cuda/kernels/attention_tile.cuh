// attention.score and attention.tile, by a warp, for 16 rows and one tile of keys. The rows are an
// MMA's left operand, so a lane has rows g and g + 8.
#pragma once
#include "attention_terms.cuh"

struct Queries {
    u32 high[2 * HEAD_RUNS][4], low[2 * HEAD_RUNS][4];  // The left operand of each dot.
    float dq[2];                                        // NaN for a head that is not finite.

    DEVICE Queries(const Arguments& a, const Rows& rows, u32 g) {
        float x[2][HEAD_RUNS * RUN];
#pragma unroll
        for (int turn = 0; turn < 2 * HEAD_RUNS; ++turn) {
            const int half = turn / HEAD_RUNS, run = turn % HEAD_RUNS,
                      column = (4 * run + threadIdx.x % 4) * RUN;
            load_run<X>((float (&)[RUN])x[half][run * RUN],
                        rows.q(g + 8 * half) + column * sizeof(X), HEAD - column);
        }
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const Quantizer quantizer = Quantizer::of<4>(x[half]);
            dq[half] = score_factor(a, quantizer);
#pragma unroll
            for (int i = 0; i < 4 * HEAD_RUNS; ++i)
                quantizer.split(high[i / 2][i % 2 * 2 + half], low[i / 2][i % 2 * 2 + half],
                                x[half] + 4 * i);
        }
    }
};

// The four lanes of a row take runs of OWN keys in turn.
template <int OWN> struct Tile {
    static constexpr int KEYS = TILE_KEYS / 4;
    int first_position;
    bool masked;
    float s[2][KEYS];                         // The scores, and later u.
    u32 high[KEYS / 8][4], low[KEYS / 8][4];  // The bytes of the weights of the values.

    DEVICE static int key_of(int i) { return (i / OWN * 4 + threadIdx.x % 4) * OWN + i % OWN; }
    // Of the lane's keys i to i + 3.
    DEVICE static Chunk<16> steps_of(const float* steps, int i) {
        return *(const Chunk<16>*)(steps + key_of(i));
    }

    // The lane's keys i to i + 3, from two products of 8 columns.
    DEVICE void score(int i, const int* dots, const float* dk, const float (&dq)[2]) {
        const auto own = steps_of(dk, i);
#pragma unroll
        for (int j = 0; j < 8; ++j) {
            const int half = j / 2 % 2, key = j / 4 * 2 + j % 2;
            s[half][i + key] = (float(dots[j]) * __uint_as_float(own.word[key])) * dq[half];
        }
    }

    DEVICE void mask(const Span (&spans)[2], float fill) {
        if (!masked) return;
#pragma unroll
        for (int i = 0; i < 2 * KEYS; ++i)
            if (!spans[i / KEYS].has(first_position + key_of(i % KEYS)))
                s[i / KEYS][i % KEYS] = fill;
    }

    // Both rows go through each step together, so that one's exchanges hide behind the other's.
    DEVICE void weigh(TileTerms (&terms)[2], const float* dv, const float (&dq)[2],
                      const Span (&spans)[2]) {
        mask(spans, MINUS_INFINITY);
        float m[2];
        int l[2] = {};
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            float two[2] = {s[half][0], s[half][1]};
#pragma unroll
            for (int i = 2; i < KEYS; ++i) two[i % 2] = fmaxf(two[i % 2], s[half][i]);
            m[half] = ceilf(reduce<4>(fmaxf(two[0], two[1]), Largest{}));
        }
#pragma unroll
        for (int i = 0; i < KEYS; i += 4) {
            const auto own = steps_of(dv, i);
#pragma unroll
            for (int j = 0; j < 8; ++j) {
                float& each = s[j / 4][i + j % 4];
                each = probability(each, m[j / 4], l[j / 4]) * __uint_as_float(own.word[j % 4]);
            }
        }
        mask(spans, 0.0f);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            u32 most = 0;
#pragma unroll
            for (int i = 0; i < KEYS; ++i) most = larger(most, __float_as_uint(s[half][i]));
            terms[half] = {m[half], float(reduce<4>(l[half], Plus{})),
                           top_of(reduce<4>(most, Largest{}), dq[half])};
        }
#pragma unroll
        for (int turn = 0; turn < 2 * KEYS / 4; ++turn) {
            const int i = turn / 2, half = turn % 2;
            split_weights(high[i / 2][i % 2 * 2 + half], low[i / 2][i % 2 * 2 + half],
                          s[half] + 4 * i, terms[half].top);
        }
    }
};
