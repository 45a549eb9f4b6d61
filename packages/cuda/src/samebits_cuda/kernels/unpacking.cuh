// From a prepared weight's codes in shared memory to an MMA's left operand.
#pragma once
#include "floats.cuh"
#include "memory.cuh"
#include "tiles.cuh"

// [half of the octet][row half], four signed bytes each.
using WeightOctets = u32[4];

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
        low = codes & 0x0f0f0f0f, high = (codes & 0xf0f0f0f0) >> 4;
    }
}

// One tile's codes in one K tile, as a lane sees them.
struct KTileCodes {
    Chunk<16> codes[NIBBLES ? 1 : 2];

    DEVICE KTileCodes(const u8* k_tile) {
#pragma unroll
        for (int i = 0; i < (NIBBLES ? 1 : 2); ++i)
            codes[i] = ((const Chunk<16>*)k_tile)[i * WARP + threadIdx.x % WARP];
    }

    // Less the format's offset, and the zero point of either row if there are any.
    DEVICE void unpack(WeightOctets& octets, int dot, const u32* zero_points = nullptr) const {
        if constexpr (NIBBLES) {
            unpack_octet(codes[0].word[2 * dot], octets[0], octets[2]);
            unpack_octet(codes[0].word[2 * dot + 1], octets[1], octets[3]);
        } else {
#pragma unroll
            for (int i = 0; i < 4; ++i) octets[i] = codes[dot].word[i];
        }
        // With 128 added to each byte, none borrows from its neighbour.
        constexpr u32 SIGNS = 0x80808080;
        const bool subtracts = ZeroPoint::present && zero_points;
#pragma unroll
        for (int i = 0; i < 4 && (OFFSET > 0 || subtracts); ++i) {
            const u32 zero = subtracts ? zero_points[i % 2] : OFFSET;
            octets[i] = (octets[i] + (SIGNS - zero * 0x01010101)) ^ SIGNS;
        }
    }
};

// Where a sub-block is half a dot, each half is a term (matmul.overlap). Lanes t = 0 and 1 hold the
// first one's columns, and the others the second's.
DEVICE void keep_part(WeightOctets& octets, int part) {
    static_assert(TERMS_PER_BLOCK == 1 || (TERMS_PER_BLOCK == 2 && SMALL_BLOCKS &&
                                           !Minimum::present && !ZeroPoint::present));
    for (u32& word : octets) word = TERMS_PER_BLOCK == 1 || threadIdx.x % 4 / 2 == part ? word : 0;
}
