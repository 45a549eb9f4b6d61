// From a tile of a folded weight to w8 + 128, in registers (fold.codes). docs/backends.md has the
// layout. Lane 4g + t has run t, of 32 columns, of rows g and g + 8.
#pragma once
#include "floats.cuh"

constexpr int RUN = 32, RUN_WORDS = RUN / 4, DOTS = FOLD_BLOCK_ELEMS / RUN;
constexpr u32 SIGNS = 0x80808080, NIBBLES = 0x0f0f0f0f;
static_assert(FOLD_BLOCK_ELEMS == 128 && FOLD_FRACTION_BITS == 8 && TILE_ROWS == 16);

// [dot][word of the dot's two][row half], which is an MMA's left operand for each dot. So dot d has
// words 2d and 2d + 1 of every run, and x must be read in the same order.
using FoldedCodes = u32[DOTS][4];

constexpr bool CROSSING = PHASE_VALUES > 0;
// The sub-blocks that a run may meet.
constexpr int PARTS = CROSSING ? 2 : larger(RUN / SUB_BLOCK_ELEMS, 1);

// A value of a field, for both of the lane's rows.
template <class T> struct Pair {
    Chunk<2 * sizeof(T)> both{};

    DEVICE void load(const u8* values, int row_values, int index) {
        const u32 at = threadIdx.x % WARP / 4 * row_values + index;
        if constexpr (sizeof(T) == 1) both.word[0] = ((const u16*)values)[at];
        if constexpr (sizeof(T) > 1) both = ((const Chunk<2 * sizeof(T)>*)values)[at];
    }
    DEVICE u32 bits(int half) const { return both.template get<8 * sizeof(T)>(half); }
    DEVICE float operator[](int half) const { return upcast<T>(bits(half)); }
};

template <class T, int START, int VALUES> DEVICE Pair<T> field_at(const u8* tile, int part) {
    Pair<T> pair;
    const u32 column = threadIdx.x % 4 * RUN + part * (RUN / PARTS);
    if constexpr (VALUES > 0) pair.load(tile + START, VALUES, column * VALUES / FOLD_BLOCK_ELEMS);
    return pair;
}

// What turns a level into w8 + 128: in the high byte of either half of levels * r + c.
struct Line {
    u32 r, c;
};

// The bytes' even and odd ones each take one multiply-add for two. The even ones are never masked
// out: their product is that of all four less that of the odd ones, which spares the busier pipe.
DEVICE u32 fold_bytes(u32 bytes, Line line) {
    const u32 odd = pick_bytes(bytes, 0, 0x4341), of_odd = odd * line.r + line.c;
    u32 rest;  // In PTX, or the compiler would factor r out again.
    asm("mad.lo.u32 %0, %1, %2, %3;" : "=r"(rest) : "r"(odd), "r"(-256 * line.r), "r"(line.c));
    return pick_bytes(bytes * line.r + rest, of_odd, 0x7351);
}

DEVICE constexpr int table_level(int code) {
    const int words[4] = {TABLE_WORD_0, TABLE_WORD_1, TABLE_WORD_2, TABLE_WORD_3};
    return i8(words[code / 4] >> code % 4 * 8);
}

// The table's 16 levels, folded.
struct Table {
    u32 words[4];

    // A level that the row lacks may overflow its half, so the larger of two takes the high one.
    DEVICE explicit Table(Line line) {
#pragma unroll
        for (int word = 0; word < 4; ++word) {
            u32 pairs[2], selector = 0;
#pragma unroll
            for (int i = 0; i < 2; ++i) {
                const int a = table_level(4 * word + 2 * i), b = table_level(4 * word + 2 * i + 1);
                const bool swapped = a * a > b * b;
                pairs[i] = u32(swapped ? b + a * 65536 : a + b * 65536) * line.r + line.c;
                selector |= ((swapped ? 0x13 : 0x31) + 0x44 * i) << 8 * i;
            }
            words[word] = pick_bytes(pairs[0], pairs[1], selector);
        }
    }

    // One prmt looks up each half of the table, and a third chooses by each code's top bit.
    DEVICE u32 look_up(u32 codes, int which_four) const {
        // In PTX, or the compiler would mask each four apart, in four more instructions for a word.
        u32 in_half, which_half;
        asm("and.b32 %0, %1, 0x77777777;" : "=r"(in_half) : "r"(codes));
        asm("lop3.b32 %0, %1, 0x44444444, 0x32103210, 0xea;" : "=r"(which_half) : "r"(codes >> 1));
        in_half >>= 16 * which_four, which_half >>= 16 * which_four;
        return pick_bytes(pick_bytes(words[0], words[1], in_half),
                          pick_bytes(words[2], words[3], in_half), which_half);
    }
};

// fold.float_levels. An f16 from 1024 to 2048 is an integer, so adding 1152 rounds the exact
// product and leaves w8 + 128 in the low byte.
DEVICE u32 fold_floats(u32 codes, u32 f) {
    constexpr u32 F16_ROUNDER = 0x64806480;
    return pick_bytes(fused_f16_pair(e4m3_to_f16_pair(codes), f * 0x10001, F16_ROUNDER),
                      fused_f16_pair(e4m3_to_f16_pair(codes >> 16), f * 0x10001, F16_ROUNDER),
                      0x6420);
}

// BITS bits of each code of a run, of both of the lane's rows.
template <int BITS> struct Part {
    static constexpr int BYTES = 2 * WARP * 4 * BITS;
    Chunk<4 * larger(BITS, 1)> rows[2];

    DEVICE explicit Part(const u8* start) {
#pragma unroll
        for (int half = 0; half < 2 && BITS > 0; ++half)
            rows[half] =
                ((const Chunk<4 * larger(BITS, 1)>*)start)[half * WARP + threadIdx.x % WARP];
    }

    // Those of columns 4i to 4i + 3, from bit AT of a byte each.
    template <int AT> DEVICE u32 bytes(int half, int i) const {
        const int bit = i / 2 * BITS, shift = i % 2 * 4 + bit % 4 - AT;
        const u32 word = rows[half].word[bit / 4], mask = ((1 << BITS) - 1) * 0x01010101 << AT;
        return (shift < 0 ? word << -shift : word >> shift) & mask;
    }
};

// The lane's share of a tile, as it is stored.
struct PackedTile {
    static constexpr int LOW_BITS = CODE_BITS < 4 ? 2 : 4;
    Part<LOW_BITS> low;
    Part<CODE_BITS - LOW_BITS> high;
    Pair<Scale> scale[PARTS];
    Pair<SubScale> sub_scale[PARTS];
    Pair<F16> minimum[PARTS];
    Pair<u8> sub_minimum[PARTS], zero_point[PARTS], phase;
    u32 factor[PARTS][2];

    DEVICE explicit PackedTile(const u8* tile) : low(tile), high(tile + low.BYTES) {
        const u32 lane = threadIdx.x % WARP;
        phase = field_at<u8, PHASE_START, PHASE_VALUES>(tile, 0);
#pragma unroll
        for (int i = 0; i < PARTS; ++i) {
            scale[i] = field_at<Scale, SCALE_START, SCALE_VALUES>(tile, i);
            sub_scale[i] = field_at<SubScale, SUB_SCALE_START, SUB_SCALE_VALUES>(tile, i);
            minimum[i] = field_at<F16, MINIMUM_START, MINIMUM_VALUES>(tile, i);
            sub_minimum[i] = field_at<u8, SUB_MINIMUM_START, SUB_MINIMUM_VALUES>(tile, i);
            zero_point[i] = field_at<u8, ZERO_POINT_START, ZERO_POINT_VALUES>(tile, i);
#pragma unroll
            for (int half = 0; half < 2 && FACTOR_VALUES > 0; ++half) {
                const int column = lane % 4 * RUN + (CROSSING ? phase.bits(half) : i * RUN / PARTS);
                Pair<F16> pair;
                pair.load(tile + FACTOR_START, FACTOR_VALUES,
                          column / SUB_BLOCK_ELEMS + (CROSSING && i && first_columns(half) < RUN));
                factor[i][half] = pair.bits(half);
            }
        }
    }

    // If blocks cross rows: from the run's start to the end of its first sub-block.
    DEVICE int first_columns(int half) const {
        return SUB_BLOCK_ELEMS - (threadIdx.x % 4 * RUN + phase.bits(half)) % SUB_BLOCK_ELEMS;
    }

    // An r too large for nearest_integer meets only the level 0, and then cancels out.
    DEVICE Line line(int part, int half, float row_factor) const {
        float dw = UE8M0_SCALES ? __uint_as_float(scale[part].bits(half) << 23) : scale[part][half];
        if constexpr (SUB_SCALE_VALUES > 0)
            dw *=
                PAIRED_SUB_SCALES ? float(sub_scale[part].bits(half) & 15) : sub_scale[part][half];
        if constexpr (LEVEL_FACTOR != 1.0f) dw *= LEVEL_FACTOR;
        const u32 r = FACTOR_VALUES ? short(factor[part][half])
                      : NARROW      ? scale[part].bits(half)
                                    : nearest_integer(dw * row_factor);
        // 128 rounds, and 32768 keeps one half from borrowing from the other.
        u32 c = 128 + 32768 - (CODE_OFFSET + zero_point[part].bits(half)) * r;
        if constexpr (MINIMUM_VALUES > 0) {
            float added = ADDS_MINIMUM ? minimum[part][half] : -minimum[part][half];
            if constexpr (SUB_MINIMUM_VALUES > 0)
                added *= PAIRED_SUB_SCALES ? float(sub_minimum[part].bits(half) >> 4)
                                           : sub_minimum[part][half];
            c += nearest_integer(added * row_factor);
        }
        return {r, c * 0x10001};
    }

    // The unsigned codes of columns 4i to 4i + 3 of the run.
    DEVICE u32 bytes(int half, int i) const {
        if constexpr (CODE_BITS == 8)
            return (i < 4 ? low.rows[half].word : high.rows[half].word)[i % 4];
        return low.bytes<0>(half, i) | high.bytes<LOW_BITS>(half, i);
    }

    // `row_factors` is the F of either row.
    DEVICE void fold(FoldedCodes& codes, const float (&row_factors)[2]) const {
#pragma unroll
        for (int turn = 0; turn < 2 * PARTS; ++turn) {
            const int half = turn / PARTS, part = turn % PARTS;
            const Line own = line(part, half, row_factors[half]);
            const Table table(own);
#pragma unroll
            for (int i = 0; i < RUN_WORDS; ++i) {
                if (!CROSSING && i * PARTS / RUN_WORDS != part) continue;
                u32 word, &into = codes[i / 2][i % 2 * 2 + half];
                if constexpr (FLOAT_LEVELS)
                    word = fold_floats(bytes(half, i), factor[part][half]);
                else if constexpr (HAS_TABLE)
                    word = table.look_up(low.rows[half].word[i / 2], i % 2);
                else
                    word = fold_bytes(bytes(half, i), own);
                if (CROSSING && part > 0) {
                    const int kept = larger(first_columns(half) - 4 * i, 0);
                    const u32 later = kept < 4 ? ~0u << 8 * kept : 0;
                    word = (into & ~later) | (word & later);
                }
                into = word;
            }
        }
    }
};

DEVICE void to_signed(FoldedCodes& into, const FoldedCodes& biased) {
#pragma unroll
    for (int i = 0; i < 4 * DOTS; ++i) into[i / 4][i % 4] = biased[i / 4][i % 4] ^ SIGNS;
}
