// The exact integer product of 16 weight rows by 8 tokens over 32 columns, by a whole warp.
//
// Lane 4g + t brings one octet of columns: of weight rows g and g + 8, and of token g. It receives
//
//     sums[0], sums[1]: row g,     tokens 2t and 2t + 1
//     sums[2], sums[3]: row g + 8, the same tokens
//
// Tensor cores take this layout as it is. dp4a gets the same sums by shuffling, on any GPU.
#pragma once
#include "unpacking.cuh"

struct TokenOctets {
    // For dp4a: [lane t ^ turn][token 2t + i][half of the octet], fetched once for many rows.
    u32 words[TENSOR_CORES ? 1 : 4][TENSOR_CORES ? 1 : 2][2];

    DEVICE void set(u32 low, u32 high) {
        if constexpr (TENSOR_CORES) {
            words[0][0][0] = low, words[0][0][1] = high;
        } else {
            const int t = threadIdx.x % 4;
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                const int turn = i / 2, lane = 4 * (2 * t + i % 2) + (t ^ turn);
                words[turn][i % 2][0] = __shfl_sync(ALL_LANES, low, lane);
                words[turn][i % 2][1] = __shfl_sync(ALL_LANES, high, lane);
            }
        }
    }
};

DEVICE void add_dots(int (&sums)[4], const WeightOctets& weights, const TokenOctets& tokens) {
    if constexpr (TENSOR_CORES) {
        mma_16x8x32(sums, weights, tokens.words[0][0]);
    } else {
#pragma unroll
        for (int i = 0; i < 16; ++i) {
            const int turn = i / 4, word = i % 4, half = word / 2, row = word % 2;
            const u32 codes =
                turn ? __shfl_xor_sync(ALL_LANES, weights[word], turn) : weights[word];
            sums[2 * row] = dot4(codes, tokens.words[turn][0][half], sums[2 * row]);
            sums[2 * row + 1] = dot4(codes, tokens.words[turn][1][half], sums[2 * row + 1]);
        }
    }
}
