// From a tile of a folded weight (docs/backends.md) to w8 (fold.codes), with a row in each lane.
//
// So r and c are plain vectors, x is broadcast, and no sum ever crosses lanes. A tile's 16 rows are
// in the order that its fields have, 0, 8, 1, 9 and so on, in as many vectors as that takes.
#pragma once
#include "floats.h"

#define TILE_ROWS 16
#define TILE_COLUMNS FOLD_BLOCK_ELEMS
#define TILE_VECTORS (TILE_ROWS / LANES)
#define RUN_COLUMNS 32
#define RUNS (TILE_COLUMNS / RUN_COLUMNS)
#define RUN_QUADS (RUN_COLUMNS / 4)
#define TILE_QUADS (TILE_COLUMNS / 4)
#define SUB_BLOCKS (TILE_COLUMNS / SUB_BLOCK_ELEMS)
// A tile's first part has so many bits of each code, and as many words for each run.
#define LOW_BITS (CODE_BITS < 4 ? 2 : 4)
#define LOW_PART_BYTES (TILE_ROWS * TILE_COLUMNS * LOW_BITS / 8)
#define NIBBLES 0x0f0f0f0f

// Without a minimum, x86 has one instruction from a signed level and r to w8, as a 16-bit integer.
// Otherwise levels stay unsigned, c has every constant term, and the high byte of a sum is w8 +
// W_BIAS.
#define SIGNED_LEVELS (X86 && !MINIMUM_VALUES && !FLOAT_LEVELS)

_Static_assert(FOLD_FRACTION_BITS == 8, "w8 is taken as the high byte of a 16-bit sum");

// One of the four values in each row's byte of `quads`, where two rows share 8 bytes.
INLINE i32v pick_value(i32v quads, int value, bool is_signed) {
    i8v index = -1;
    EACH(lane, LANES) index[4 * lane + 3 * is_signed] = lane % 4 / 2 * 8 + 2 * value + lane % 2;
    return pick_bytes(quads, index) >> 24 * is_signed;
}

// Part `part` of each pair of rows, where a pair has `parts` of this type.
#define PAIRS_PART(type, parts, part, field)                            \
    ({                                                                  \
        VECTOR(type, LANES / 2 * (parts)) all;                          \
        const int bytes = LANES / 2 * (parts) * sizeof(type);           \
        __builtin_memcpy(&all, (field) + first / LANES * bytes, bytes); \
        VECTOR(type, LANES / 2) own;                                    \
        EACH(pair, LANES / 2) own[pair] = all[pair * (parts) + (part)]; \
        own;                                                            \
    })

// A field's value for the rows from lane `first` on. Those of two rows lie side by side.
#define FIELD(NAME, sub_block)                                                                   \
    ({                                                                                           \
        enum { VALUES = MAX(NAME##_VALUES, 1), QUADS = MAX(VALUES / 4, 1) };                     \
        const int value = VALUES > SUB_BLOCKS ? sub_block : sub_block * VALUES / SUB_BLOCKS;     \
        const u8* field = tile + NAME##_START;                                                   \
        !PORTABLE && sizeof(NAME##_TYPE) == 1 && VALUES % 4 == 0                                 \
            ? pick_value((i32v)PAIRS_PART(u64, QUADS, value / 4, field), value % 4,              \
                         NAME##_DTYPE == INT8)                                                   \
            : CONVERT((VECTOR(NAME##_TYPE, LANES))PAIRS_PART(NAME##_PAIR, VALUES, value, field), \
                      i32v);                                                                     \
    })

// For each sub-block, in both halves of each lane. With float levels, r is the bits of f. With
// blocks that cross rows, there is one more sub-block.
typedef struct {
    u16v r[SUB_BLOCKS + 1], c[SUB_BLOCKS + 1], zero_point[SUB_BLOCKS + 1], phase;
} Terms;

INLINE u16v in_both_halves(i32v value) {
    i8v index;
    EACH(i, 4 * LANES) index[i] = i % 16 / 4 * 4 + i % 2;
    return (u16v)(PORTABLE ? (value & 0xffff) | value << 16 : pick_bytes(value, index));
}

// All of this is modulo 2^16, where a sum that fits is right whatever its terms do. An r or c
// beyond ROUNDER's range meets no level but 0, or lies in a special row, whose sums are dropped.
INLINE Terms terms_of(const u8* tile, int first, f32v row_factor) {
    Terms terms;
    if (PHASE_VALUES) terms.phase = in_both_halves(FIELD(PHASE, 0));
    EACH(s, SUB_BLOCKS + PHASE_VALUES) {
        i32v r;
        if (FACTOR_VALUES) {
            r = FIELD(FACTOR, s);
        } else if (NARROW) {
            r = FIELD(SCALE, s);
        } else {
            const i32v stored = FIELD(SCALE, s);
            f32v dw = UE8M0_SCALES ? (f32v)(stored << 23) : upcast(stored, SCALE_DTYPE);
            if (SUB_SCALE_VALUES)
                dw *= CONVERT(FIELD(SUB_SCALE, s) & (PAIRED_SUB_SCALES ? 15 : -1), f32v);
            r = (i32v)(dw * LEVEL_FACTOR * row_factor + ROUNDER);
        }
        terms.r[s] = FLOAT_LEVELS ? (u16v)from_f16(r) : in_both_halves(r);

        // The constant is even, so that it can be added with ROUNDER and leave the ties alone.
        const u16 constant = 128 + (W_BIAS << 8);
        terms.c[s] = constant;
        if (MINIMUM_VALUES) {
            f32v minimum = upcast(FIELD(MINIMUM, s), MINIMUM_DTYPE);
            if (SUB_MINIMUM_VALUES)
                minimum *= CONVERT(FIELD(SUB_MINIMUM, s) >> 4 * PAIRED_SUB_SCALES, f32v);
            const f32v scaled = (ADDS_MINIMUM ? minimum : -minimum) * row_factor;
            terms.c[s] = in_both_halves((i32v)(scaled + (ROUNDER + constant)));
        }
        terms.zero_point[s] = ZERO_POINT_VALUES ? in_both_halves(FIELD(ZERO_POINT, s)) : 0;
        terms.c[s] -= (terms.zero_point[s] + (u16)(HAS_TABLE ? 128 : CODE_OFFSET)) * terms.r[s];
    }
    return terms;
}

// The 16 bytes from `offset` of the rows from lane `first` on, in a part with rows of `pitch`
// bytes.
INLINE void read_words(const u8* part, int pitch, int first, int offset, i32v words[4]) {
    transpose_pairs(part + first / 2 * pitch + offset, pitch, TILE_ROWS / 2 * pitch, words);
}

// The second part of 3-, 5- and 6-bit codes: HIGH_BITS words for each run.
#define HIGH_BITS (CODE_BITS % LOW_BITS)
typedef struct {
    i32v words[2 * RUNS];
} HighBits;

INLINE HighBits high_bits_of(const u8* tile, int first) {
    HighBits high;
    EACH(i, HIGH_BITS) read_words(tile + LOW_PART_BYTES, 16 * HIGH_BITS, first, 16 * i, high.words + 4 * i);
    return high;
}

// The four nibbles in the low half of each lane, as its bytes.
INLINE i32v spread_nibbles(i32v word) {
    const i32v pairs = (word & 0xff) | (word << 8 & 0xff0000);
    return (pairs | pairs << 4) & NIBBLES;
}

// The levels of quad q of a run, but for any zero point, from the words that hold the run.
INLINE i32v levels_of(const i32v* words, const HighBits* high, int run, int q) {
    const int word = q / 2, half = q % 2;
    const char offset = SIGNED_LEVELS ? CODE_OFFSET : 0;
    i8 table[16];
    if (HAS_TABLE) {
        EACH(i, 16) table[i] = LEVELS[i] + (SIGNED_LEVELS ? 0 : 128);
        return lookup(table, spread_nibbles(words[word] >> 16 * half));
    }
    const u16v packed = (u16v)words[(run * LOW_BITS + word * LOW_BITS / 4) % 4];
    const u16 low_shift = 4 * half + word * LOW_BITS % 4, low_mask = 0x101 * ((1 << LOW_BITS) - 1);
    const i32v low = CODE_BITS == 8 ? words[q] : (i32v)(packed >> low_shift & low_mask);
    if (!HIGH_BITS) return (i32v)((i8v)low - offset);
    const i32v nibbles = high->words[run * HIGH_BITS + word * HIGH_BITS / 4] >> 4 * half & NIBBLES;
    const int shift = word * HIGH_BITS % 4, mask = (1 << HIGH_BITS) - 1;
    if (PORTABLE) return low | (nibbles >> shift & 0x01010101 * mask) << LOW_BITS;
    EACH(i, 16) table[i] = ((i >> shift & mask) << LOW_BITS) - offset;
    return low | lookup(table, nibbles);
}

// fold.float_levels, for the E4M3 codes in the halves.
INLINE u16v fold_floats(u16v codes, f32v f) {
    i32v sums = 0;
    EACH(half, 2) {
        const i32v folded = rne_int(from_e4m3((i32v)codes >> 16 * half) * f);
        sums |= ((folded + W_BIAS) & 0xff) << (8 + 16 * half);
    }
    return (u16v)sums;
}

// Folds `column` and `column + 2`, which are the even or the odd bytes of a quad.
INLINE u16v fold_pair(i32v levels, const Terms* terms, int column) {
    const int s = column / SUB_BLOCK_ELEMS, odd = column % 2;
    u16v r = terms->r[s], c = terms->c[s];
    if (PHASE_VALUES) {
        const u16v within = (u16v)(i32v)(column % SUB_BLOCK_ELEMS * 0x10001 + 0x20000);
        const i16v is_next = terms->phase + within >= SUB_BLOCK_ELEMS;
        r = is_next ? terms->r[s + 1] : r, c = is_next ? terms->c[s + 1] : c;
    }
#if SIGNED_LEVELS
    const i8v zero_points = (i8v)(terms->zero_point[s] * 0x101);
    return (u16v)scale_bytes((i32v)((i8v)levels - zero_points), odd, (i16v)r);
#else
    const u16v wide = odd ? (u16v)levels >> 8 : (u16v)levels & 0xff;
    return FLOAT_LEVELS ? fold_floats(wide, (f32v)r) : wide * r + c;
#endif
}

// One run of the rows from lane `first` on. Each quad comes as its even and its odd columns.
INLINE void fold_run(const u8* tile, int first, int run, const Terms* terms, const HighBits* high,
                     u16v quads[RUN_QUADS][2]) {
    i32v words[8];
    read_words(tile, 16 * LOW_BITS, first, run * LOW_BITS / 4 * 16, words);
    if (CODE_BITS == 8) read_words(tile + LOW_PART_BYTES, 64, first, 16 * run, words + 4);
    EACH(q, RUN_QUADS)
        EACH(odd, 2) {
            const i32v levels = levels_of(words, high, run, q);
            quads[q][odd] = fold_pair(levels, terms, run * RUN_COLUMNS + 4 * q + odd);
        }
}

// w8 + W_BIAS, in the order of the columns.
INLINE i32v as_bytes(const u16v quad[2]) {
    if (SIGNED_LEVELS) return (i32v)((quad[0] & 0xff) | quad[1] << 8) ^ W_BIASES;
    return (i32v)(quad[0] >> 8 | (quad[1] & 0xff00));
}
