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
#define LOW_PART_BYTES (TILE_ROWS * TILE_COLUMNS / 2)
#define NIBBLES 0x0f0f0f0f

_Static_assert(FOLD_FRACTION_BITS == 8, "w8 is taken as the high byte of a 16-bit sum");

// One of a field's values for the rows from lane `first` on. Two rows' values lie side by side.
#define FIELD(NAME, sub_block, first)                                                        \
    ({                                                                                       \
        enum { VALUES = MAX(NAME##_VALUES, 1), PAIRS = LANES / 2 };                          \
        VECTOR(NAME##_PAIR, PAIRS * VALUES) all;                                             \
        const int bytes = PAIRS * VALUES * sizeof(NAME##_PAIR);                              \
        __builtin_memcpy(&all, tile + NAME##_START + (first) / LANES * bytes, bytes);        \
        const int value = VALUES > SUB_BLOCKS ? sub_block : sub_block * VALUES / SUB_BLOCKS; \
        VECTOR(NAME##_PAIR, PAIRS) own;                                                      \
        EACH(pair, PAIRS) own[pair] = all[pair * VALUES + value];                            \
        CONVERT(BITS(own, VECTOR(NAME##_TYPE, LANES)), i32v);                                \
    })

// For each sub-block, r and a c that holds every constant term, in both halves of each lane. With
// float levels, r is the bits of f. With blocks that cross rows, there is one more sub-block.
typedef struct {
    i32v r[SUB_BLOCKS + 1], c[SUB_BLOCKS + 1], phase;
} Terms;

INLINE i32v in_both_halves(i32v value) {
    u16v halves = (u16v)value;
    halves.odd = halves.even;
    return (i32v)halves;
}

// All of this is modulo 2^16, where a sum that fits is right whatever its terms do. An r or c
// beyond ROUNDER's range meets no level but 0, or lies in a special row, whose sums are dropped.
INLINE Terms terms_of(const u8* tile, int first, f32v row_factor) {
    Terms terms;
    if (PHASE_VALUES) terms.phase = in_both_halves(FIELD(PHASE, 0, first));
    EACH(s, SUB_BLOCKS + PHASE_VALUES) {
        i32v r, c = 128 + (W_BIAS << 8);
        if (FACTOR_VALUES) {
            r = FIELD(FACTOR, s, first);
        } else {
            const i32v stored = FIELD(SCALE, s, first);
            f32v dw = UE8M0_SCALES ? (f32v)(stored << 23) : upcast(stored, SCALE_DTYPE);
            if (SUB_SCALE_VALUES) dw *= CONVERT(FIELD(SUB_SCALE, s, first), f32v);
            r = (i32v)(dw * LEVEL_FACTOR * row_factor + ROUNDER);
        }
        if (MINIMUM_VALUES) {
            f32v minimum = upcast(FIELD(MINIMUM, s, first), MINIMUM_DTYPE);
            if (SUB_MINIMUM_VALUES) minimum *= CONVERT(FIELD(SUB_MINIMUM, s, first), f32v);
            c += (i32v)((ADDS_MINIMUM ? minimum : -minimum) * row_factor + ROUNDER);
        }
        i32v zero = HAS_TABLE ? 128 : CODE_OFFSET;
        if (ZERO_POINT_VALUES) zero += FIELD(ZERO_POINT, s, first);
        terms.r[s] = FLOAT_LEVELS ? (i32v)from_f16(r) : in_both_halves(r);
        terms.c[s] = in_both_halves((i32v)((u16v)c - (u16v)zero * (u16v)r));
    }
    return terms;
}

// fold.float_levels, for a quad of E4M3 codes.
INLINE i32v fold_floats(i32v codes, f32v f) {
    i32v quad = 0;
    EACH(i, 4) {
        const i32v size = codes >> 8 * i & 0x7f, sign = codes << (24 - 8 * i) & SIGN;
        const i32v level =
            size < 8 ? (i32v)(CONVERT(size, f32v) * 0x1p-9f) : (size + (120 << 3)) << 20;
        quad |= (rne_int((f32v)(level | sign) * f) & 0xff) << 8 * i;
    }
    return quad ^ W_BIASES;
}

// Columns `column` and `column + 2` of each row, as w8 in the high byte of each half.
INLINE u16v fold_pair(u16v levels, const Terms* terms, int column) {
    const int s = column / SUB_BLOCK_ELEMS;
    u16v r = (u16v)terms->r[s], c = (u16v)terms->c[s];
    if (PHASE_VALUES) {
        const i16v within = (i16v)(i32v)(column % SUB_BLOCK_ELEMS * 0x10001 + 0x20000);
        const i16v is_next = (i16v)terms->phase + within >= SUB_BLOCK_ELEMS;
        r = is_next ? (u16v)terms->r[s + 1] : r, c = is_next ? (u16v)terms->c[s + 1] : c;
    }
    return levels * r + c;
}

INLINE i32v high_bytes(u16v even, u16v odd) { return (i32v)(even >> 8 | (odd & 0xff00)); }

// The levels are unsigned bytes.
INLINE i32v fold_quad(i32v levels, const Terms* terms, int column) {
    if (FLOAT_LEVELS) return fold_floats(levels, (f32v)terms->r[0]);
    return high_bytes(fold_pair((u16v)levels & 0xff, terms, column),
                      fold_pair((u16v)levels >> 8, terms, column + 1));
}

// The four nibbles in the low half of each lane, as its bytes.
INLINE i32v spread_nibbles(i32v word) {
    const i32v pairs = (word & 0xff) | (word << 8 & 0xff0000);
    return (pairs | pairs << 4) & NIBBLES;
}

// The 16 bytes from `offset` of the rows from lane `first` on, in a part with rows of `pitch`
// bytes.
INLINE void read_words(const u8* part, int pitch, int first, int offset, i32v words[4]) {
    transpose_pairs(part + first / 2 * pitch + offset, pitch, TILE_ROWS / 2 * pitch, words);
}

// The second part of 5- and 6-bit codes: CODE_BITS - 4 words for each run.
typedef struct {
    i32v words[2 * RUNS];
} HighBits;

INLINE HighBits high_bits_of(const u8* tile, int first) {
    HighBits high;
    EACH(i, CODE_BITS % 4) {
        read_words(tile + LOW_PART_BYTES, 16 * (CODE_BITS % 4), first, 16 * i, high.words + 4 * i);
    }
    return high;
}

// w8 + W_BIAS, for one run of the rows from lane `first` on.
INLINE void fold_run(const u8* tile, int first, int run, const Terms* terms, const HighBits* high,
                     i32v quads[RUN_QUADS]) {
    i32v words[4];
    read_words(tile, 64, first, 16 * run, CODE_BITS == 8 ? quads : words);
    if (CODE_BITS == 8) read_words(tile + LOW_PART_BYTES, 64, first, 16 * run, quads + 4);
    EACH(q, RUN_QUADS) {
        const int word = q / 2, half = q % 2, bits = CODE_BITS % 4;
        if (HAS_TABLE)
            quads[q] = lookup(UNSIGNED_TABLE, spread_nibbles(words[word] >> 16 * half));
        else if (CODE_BITS < 8)
            quads[q] = words[word] >> 4 * half & NIBBLES;
        if (bits) {
            const i32v own = high->words[run * bits + word * bits / 4];
            const int shift = word * bits % 4;
            quads[q] |= (half ? own >> shift : own << (4 - shift)) & 0x10101010 * ((1 << bits) - 1);
        }
        quads[q] = fold_quad(quads[q], terms, run * RUN_COLUMNS + 4 * q);
    }
}
