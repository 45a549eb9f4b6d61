// fold_activations, for one token, which stays in registers.
#pragma once
#include "folded_source.cuh"

struct Token {
    Chunk<X_RUN> codes[RUNS];
    u32 multipliers[RUNS];
    float step;
};

// fold_activations.heights. Adding 2^23 toward zero leaves the integer part in the low bits.
template <class Floats> DEVICE u32 height(const Floats& x, float amax) {
    const float scale = float(FOLD_LIMIT) / fmaxf(amax, BLOCK_FLOOR);
    u32 sum = 0;
#pragma unroll
    for (int i = 0; i < X_RUN; ++i) sum += __float_as_uint(__fadd_rz(fabsf(x[i]) * scale, 0x1p23f));
    sum = reduce<SHARING>(sum, Plus{}) % (1 << 23) / FOLD_BLOCK_ELEMS + FOLD_HEIGHT_MARGIN;
    return smaller(larger(sum, u32(FOLD_LEAST_HEIGHT)), u32(FOLD_LIMIT));
}

template <class T, int PIECES>
DEVICE void fold_token(Token& token, const Source& from, i64 row, int k, u32 blocks) {
    Run<T, PIECES> x[RUNS];
    load_token(x, from, row, k);
    float amax[RUNS] = {}, top = 0.0f;
    u32 h[RUNS], t[RUNS];
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
#pragma unroll
        for (int i = 0; i < X_RUN; ++i) amax[run] = larger_or_nan(amax[run], fabsf(x[run][i]));
        amax[run] = reduce_amax<SHARING>(amax[run]);
        top = larger_or_nan(top, amax[run]);
        h[run] = height(x[run], amax[run]);
    }
    top = reduce_row(top, LargestOrNan{});

    // fold_activations.multipliers, with T and H in the halves of one sum.
    const float per_tick = float(FOLD_TICKS) / top;
    u64 both = 0;
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
        t[run] = __float2uint_rz(amax[run] * per_tick) + 1;
        if (block_of(run) < blocks && threadIdx.x % SHARING == 0)
            both += u64(h[run]) << 32 | t[run] * h[run];
    }
    both = reduce_row(both, Plus{});
    const int heights = both >> 32;
    const u32 weighted = both,
              budget = larger(FOLD_BUDGET - 2 * heights, (FOLD_BUDGET - heights) >> 1);
    const float step = top * (float(weighted) / (float(FOLD_TICKS) * float(FOLD_LIMIT * budget)));
    const bool zeros = top < FOLD_AMAX_FLOOR, usable = !zeros && step < FOLD_STEP_CEILING;
    token.step = usable ? step : zeros ? 0.0f : __uint_as_float(NAN_F32);

#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
        token.multipliers[run] = usable ? (t[run] * budget + weighted - 1) / weighted | 1 : 1;
        const float scale = 1.0f / (step * float(token.multipliers[run]));
#pragma unroll
        for (int word = 0; word < X_RUN / 4; ++word) {
            u32 rounded[4];
#pragma unroll
            for (int i = 0; i < 4; ++i)
                rounded[i] = __float_as_uint(x[run][4 * word + i] * scale + ROUNDER);
            token.codes[run].word[word] = usable ? low_bytes(rounded) : 0;
        }
    }
}

// Into the token's own rows of the planes.
DEVICE void write_planes(const Token& token, u8* codes, int* multipliers, u32 blocks) {
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
        if (block_of(run) >= blocks) break;
        ((Chunk<X_RUN>*)codes)[run * CLUSTER_THREADS + thread_in_row()] = token.codes[run];
        if (threadIdx.x % SHARING == 0) multipliers[block_of(run)] = token.multipliers[run];
    }
}
