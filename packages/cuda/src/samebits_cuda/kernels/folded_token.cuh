// fold_activations, for one token, which stays in registers.
#pragma once
#include "folded_source.cuh"

// The threads that share RUNS blocks take one each, for the steps that a block needs only once.
static_assert(RUNS <= BLOCK_THREADS);
DEVICE u32 own_block() { return block_of(threadIdx.x % RUNS); }
DEVICE bool leads_block(u32 blocks) {
    return threadIdx.x % BLOCK_THREADS < RUNS && own_block() < blocks;
}

DEVICE float of_run(float own, int run) {
    return RUNS == 1 ? own : __shfl_sync(ALL_LANES, own, run, BLOCK_THREADS);
}

// From a value for each of the thread's runs, to that of all of its own block.
template <class T, class Combine> DEVICE T reduce_blocks(T (&values)[RUNS], Combine combine) {
#pragma unroll
    for (int step = 1; step < BLOCK_THREADS; step *= 2) {
        const bool upper = step < RUNS && threadIdx.x & step;
#pragma unroll
        for (int run = 0; run < RUNS; run += 2 * step) {
            const T low = values[run], high = values[(run + step) % RUNS];
            values[run] =
                combine(upper ? high : low, __shfl_xor_sync(ALL_LANES, upper ? low : high, step));
        }
    }
    return values[0];
}

// `reduce_row` for COUNT words at once, with one barrier where that has two. So a kernel may call
// each instance only once. Combining a word with 0 must leave it as it is.
template <int COUNT, class Combine> DEVICE void reduce_words(u32 (&words)[COUNT], Combine combine) {
    __shared__ u32 of_warps[COUNT][THREADS / WARP];
    const u32 lane = threadIdx.x % WARP;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
        words[i] = reduce<WARP>(words[i], combine);
        if (lane == 0) of_warps[i][threadIdx.x / WARP] = words[i];
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
        const u32 own = lane < THREADS / WARP ? of_warps[i][lane] : 0;
        words[i] = reduce_cluster<1>(reduce<WARP>(own, combine), combine);
    }
}

struct Token {
    Chunk<X_RUN> codes[RUNS];
    u32 multiplier;  // Of the thread's own block.
    float step;
};

// fold_activations.heights. Adding 2^23 toward zero leaves the integer part in the low bits.
template <class Floats> DEVICE u32 height(const Floats (&x)[RUNS], float amax) {
    const float own_scale = float(FOLD_LIMIT) / fmaxf(amax, BLOCK_FLOOR);
    u32 sums[RUNS] = {};
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
        const float scale = of_run(own_scale, run);
#pragma unroll
        for (int i = 0; i < X_RUN; ++i)
            sums[run] += __float_as_uint(__fadd_rz(fabsf(x[run][i]) * scale, 0x1p23f));
    }
    const u32 mean = reduce_blocks(sums, Plus{}) % (1 << 23) / FOLD_BLOCK_ELEMS;
    return smaller(larger(mean + FOLD_HEIGHT_MARGIN, u32(FOLD_LEAST_HEIGHT)), u32(FOLD_LIMIT));
}

template <class T, int PIECES>
DEVICE void fold_token(Token& token, const Source& from, i64 row, int k, u32 blocks) {
    Run<T, PIECES> x[RUNS];
    load_token(x, from, row, k);
    // A warp that is past the token's end leaves its scheduler to the others.
    const bool is_idle = __all_sync(ALL_LANES, block_of(0) >= blocks);
    float amax = 0.0f;
    u32 h = 0;
    if (!is_idle) {
        float largest[RUNS] = {};
#pragma unroll
        for (int i = 0; i < RUNS * X_RUN; ++i)
            largest[i / X_RUN] = larger_or_nan(largest[i / X_RUN], fabsf(x[i / X_RUN][i % X_RUN]));
        amax = reduce_blocks(largest, LargestOrNan{});
        h = height(x, amax);
    }
    u32 top_bits[] = {magnitude_bits(amax)};
    reduce_words(top_bits, Largest{});
    const float top = __uint_as_float(top_bits[0]);

    // fold_activations.multipliers, whose T and H are the two sums.
    const u32 t = __float2uint_rz(amax * (float(FOLD_TICKS) / top)) + 1;
    u32 sums[] = {leads_block(blocks) ? t * h : 0, leads_block(blocks) ? h : 0};
    reduce_words(sums, Plus{});
    const int heights = sums[1];
    const u32 weighted = sums[0],
              budget = larger(FOLD_BUDGET - 2 * heights, (FOLD_BUDGET - heights) >> 1);
    const float step = top * (float(weighted) / (float(FOLD_TICKS) * float(FOLD_LIMIT * budget)));
    const bool zeros = top < FOLD_AMAX_FLOOR, usable = !zeros && step < FOLD_STEP_CEILING;
    token.step = usable ? step : zeros ? 0.0f : __uint_as_float(NAN_F32);
    if (is_idle) return;
    token.multiplier = usable ? (t * budget + weighted - 1) / weighted | 1 : 1;

    const float own_scale = 1.0f / (step * float(token.multiplier));
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
        const float scale = of_run(own_scale, run);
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
    }
    if (leads_block(blocks)) multipliers[own_block()] = token.multiplier;
}
