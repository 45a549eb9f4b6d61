// A lane's share of x for one step of K. Loading is kept apart from using, so that the kernel can
// ask for the next step while it works on this one.
#pragma once
#include "weights.cuh"

// For 8 tokens. Lane 4g + t has the codes of token g, and its scale and sum in term t % STEP_TERMS.
struct TokenStep {
    Chunk<OCTET> octets[STEP_DOTS];
    float scale, sum;
    FragmentFactors factors[2];  // In their place, with X_IN_FRAGMENTS.

    // The fragments are in the place of x's codes.
    DEVICE void load_fragment(const Arguments& a, u32 column, u32 token_tile) {
        const Fragment& fragment =
            ((const Fragment*)
                 a.x.code)[u64(token_tile) * fragment_steps(a.k) + column / STEP_ELEMS];
#pragma unroll
        for (int i = 0; i < STEP_K_TILES; ++i) {
            const auto both = fragment.codes[i][threadIdx.x % WARP];
            octets[2 * i] = {both.word[0], both.word[1]},
                       octets[2 * i + 1] = {both.word[2], both.word[3]};
        }
#pragma unroll
        for (int i = 0; i <= Minimum::present; ++i)
            factors[i] = fragment.factors[i][threadIdx.x % 4];
    }

    // X_WHOLE says that x is aligned and that K is whole turns, so that nothing needs a mask.
    DEVICE void load(const Arguments& a, u32 column, i64 token) {
        const int t = threadIdx.x % 4;
        const i64 blocks = WHOLE_ROW ? 1 : ceil_div(a.k, larger(X_BLOCK_ELEMS, 1));
        const u8* row = a.x.code + token * (WHOLE_ROW ? a.k : blocks * X_BLOCK_ELEMS);
#pragma unroll
        for (int dot = 0; dot < STEP_DOTS; ++dot) {
            const int offset = dot / 2 * K_TILE_ELEMS + octet_column(dot % 2, t);
            const u8* from = row + column + offset;
            if constexpr (!X_WHOLE) {
                octets[dot] =
                    load_chunk<OCTET>(from, valid_items(i64(column) + offset, a.k, OCTET));
            } else if constexpr (SMALL_BLOCKS) {
                octets[dot] = *(const Chunk<OCTET>*)from;
            } else if (dot % 2 == 0) {
                const auto both = *(const Chunk<2 * OCTET>*)from;
                octets[dot] = {both.word[0], both.word[1]};
                octets[dot + 1] = {both.word[2], both.word[3]};
            }
        }
        if constexpr (!WHOLE_ROW) {
            const u32 block = column / larger(X_BLOCK_ELEMS, 1) + t % STEP_TERMS;
            const bool exists = X_WHOLE || block < blocks;
            scale = exists ? ((const float*)a.x.scale + token * blocks)[block] : MATMUL_FILL;
            if constexpr (Minimum::present) {
                sum = exists ? ((const float*)a.x.sum + token * blocks)[block] : MATMUL_FILL;
            }
        }
    }
};

// The same step, as the lane's sums need it: for tokens 2t and 2t + 1.
struct Tokens {
    TokenOctets octets[STEP_DOTS];
    float dx[STEP_TERMS][2], sum[STEP_TERMS][2];
    int code_sum[STEP_TERMS][4];

    DEVICE void set(const TokenStep& step) {
#pragma unroll
        for (int dot = 0; dot < STEP_DOTS; ++dot) {
            octets[dot].set(step.octets[dot].word[0], step.octets[dot].word[1]);
        }
#pragma unroll
        for (int i = 0; i < 2 * STEP_TERMS && !WHOLE_ROW; ++i) {
            const int term = i / 2, lane = 4 * (threadIdx.x % 4 * 2 + i % 2) + term;
            if constexpr (X_IN_FRAGMENTS) {
                dx[term][i % 2] = __uint_as_float(step.factors[0].word[i]);
                sum[term][i % 2] = __uint_as_float(step.factors[Minimum::present].word[i]);
                continue;
            }
            dx[term][i % 2] = __shfl_sync(ALL_LANES, read_factor(step.scale), lane);
            if constexpr (Minimum::present) {
                sum[term][i % 2] = __shfl_sync(ALL_LANES, read_factor(step.sum), lane);
            }
        }
        if constexpr (ZeroPoint::present) {
            // The sum of x's codes, as a product with ones. A zero point then costs one integer
            // multiply-add per term, not a subtraction per code.
            constexpr u32 ONES = 0x01010101;
            const WeightOctets ones = {ONES, ONES, ONES, ONES};
#pragma unroll
            for (int i = 0; i < 4 * STEP_TERMS; ++i) code_sum[i / 4][i % 4] = 0;
#pragma unroll
            for (int dot = 0; dot < STEP_DOTS; ++dot) {
                add_dots(code_sum[dot * STEP_TERMS / STEP_DOTS], ones, octets[dot]);
            }
        }
    }
};
