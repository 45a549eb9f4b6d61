// The exact integer product of 16 weight rows by 8 tokens over 32 columns, by a whole warp.
//
// Lane 4g + t brings one octet of columns: of weight rows g and g + 8, and of token g. It receives
//
//     sums[0], sums[1]: row g,     tokens 2t and 2t + 1
//     sums[2], sums[3]: row g + 8, the same tokens
//
// Tensor cores take this layout as it is. dp4a gets the same sums by shuffling, on any card.
#pragma once
#include "ptx.cuh"

// [half of the octet][row half], four signed bytes each.
using WeightOctets = u32[4];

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

// matmul.table, for four codes. One prmt looks up each half of the table, and
// a third chooses between them by each code's top bit.
DEVICE u32 look_up_four(u32 in_half, u32 which_half) {
    // Adding a zero that the compiler cannot see keeps the table in registers, where a constant
    // would otherwise be set again before every use.
    const u32 zero = threadIdx.y;
    const u32 lower = pick_bytes(TABLE_WORD_0 + zero, TABLE_WORD_1 + zero, in_half);
    const u32 upper = pick_bytes(TABLE_WORD_2 + zero, TABLE_WORD_3 + zero, in_half);
    return pick_bytes(lower, upper, which_half);
}

// An octet of 4-bit codes as two words of signed bytes.
DEVICE void unpack_octet(u32 codes, u32& low, u32& high) {
    if constexpr (TABLE_SIZE > 0) {
        const u32 in_half = codes & 0x77777777, which_half = (codes >> 1 & 0x44444444) | 0x32103210;
        low = look_up_four(in_half, which_half);
        high = look_up_four(in_half >> 16, which_half >> 16);
    } else {
        low = codes & 0x0f0f0f0f, high = codes >> 4 & 0x0f0f0f0f;
    }
}
