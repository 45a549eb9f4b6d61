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
    u16v r[SUB_BLOCKS + 1], c[SUB_BLOCKS + 1], phase;
} Terms;

INLINE u16v in_both_halves(i32v value) {
#if AVX512 || AVX2  // clang makes three instructions of the plain form.
    i8v index;
    EACH(i, 4 * LANES) index[i] = i % 16 / 4 * 4 + i % 2;
    __asm__("vpshufb %1, %0, %0" : "+v"(value) : "v"(index));
    return (u16v)value;
#else
    u16v halves = (u16v)value;
    halves.odd = halves.even;
    return halves;
#endif
}

// All of this is modulo 2^16, where a sum that fits is right whatever its terms do. An r or c
// beyond ROUNDER's range meets no level but 0, or lies in a special row, whose sums are dropped.
INLINE Terms terms_of(const u8* tile, int first, f32v row_factor) {
    Terms terms;
    if (PHASE_VALUES) terms.phase = in_both_halves(FIELD(PHASE, 0, first));
    EACH(s, SUB_BLOCKS + PHASE_VALUES) {
        i32v r;
        if (FACTOR_VALUES) {
            r = FIELD(FACTOR, s, first);
        } else {
            const i32v stored = FIELD(SCALE, s, first);
            f32v dw = UE8M0_SCALES ? (f32v)(stored << 23) : upcast(stored, SCALE_DTYPE);
            if (SUB_SCALE_VALUES) dw *= CONVERT(FIELD(SUB_SCALE, s, first), f32v);
            r = (i32v)(dw * LEVEL_FACTOR * row_factor + ROUNDER);
        }
        terms.r[s] = FLOAT_LEVELS ? (u16v)from_f16(r) : in_both_halves(r);

        // The constant is even, so that it can be added with ROUNDER and leave the ties alone.
        const u16 constant = 128 + (W_BIAS << 8);
        terms.c[s] = constant;
        if (MINIMUM_VALUES) {
            f32v minimum = upcast(FIELD(MINIMUM, s, first), MINIMUM_DTYPE);
            if (SUB_MINIMUM_VALUES) minimum *= CONVERT(FIELD(SUB_MINIMUM, s, first), f32v);
            const f32v scaled = (ADDS_MINIMUM ? minimum : -minimum) * row_factor;
            terms.c[s] = in_both_halves((i32v)(scaled + (ROUNDER + constant)));
        }
        u16v zero = HAS_TABLE ? 128 : CODE_OFFSET;
        if (ZERO_POINT_VALUES) zero += in_both_halves(FIELD(ZERO_POINT, s, first));
        terms.c[s] -= zero * terms.r[s];
    }
    return terms;
}

// A quad in two vectors of 16-bit halves: its columns 0 and 2, and its columns 1 and 3.
typedef struct {
    u16v even, odd;
} Split;

INLINE Split split(i32v quad) { return (Split){(u16v)quad & 0xff, (u16v)quad >> 8}; }
INLINE i32v high_bytes(Split sums) { return (i32v)(sums.even >> 8 | (sums.odd & 0xff00)); }

// fold.float_levels, for the E4M3 codes in the halves.
INLINE u16v fold_floats(u16v codes, f32v f) {
    i32v sums = 0;
    EACH(half, 2) {
        const i32v code = (i32v)codes >> 16 * half, size = code & 0x7f;
        const i32v level =
            size < 8 ? (i32v)(CONVERT(size, f32v) * 0x1p-9f) : (size + (120 << 3)) << 20;
        const i32v folded = rne_int((f32v)(level | (code << 24 & SIGN)) * f);
        sums |= ((folded + W_BIAS) & 0xff) << (8 + 16 * half);
    }
    return (u16v)sums;
}

// For the unsigned levels of `column` and `column + 2`, sums whose high bytes are w8 + W_BIAS.
INLINE u16v fold_pair(u16v levels, const Terms* terms, int column) {
    const int s = column / SUB_BLOCK_ELEMS;
    u16v r = terms->r[s], c = terms->c[s];
    if (FLOAT_LEVELS) return fold_floats(levels, (f32v)r);
    if (PHASE_VALUES) {
        const u16v within = (u16v)(i32v)(column % SUB_BLOCK_ELEMS * 0x10001 + 0x20000);
        const i16v is_next = terms->phase + within >= SUB_BLOCK_ELEMS;
        r = is_next ? terms->r[s + 1] : r, c = is_next ? terms->c[s + 1] : c;
    }
    return levels * r + c;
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

// The unsigned levels of quad q of a run, from that run's words.
INLINE Split levels_of(const i32v* words, const HighBits* high, int run, int q) {
    const int word = q / 2, half = q % 2, bits = CODE_BITS % 4;
    if (CODE_BITS == 8) return split(words[q]);
    if (HAS_TABLE) return split(lookup(UNSIGNED_TABLE, spread_nibbles(words[word] >> 16 * half)));
    const u16v low = (u16v)words[word];
    if (!bits) return (Split){low >> 4 * half & 15, low >> (8 + 4 * half) & 15};
    const i32v own = high->words[run * bits + word * bits / 4];
    const int shift = word * bits % 4;
    const i32v top = (half ? own >> shift : own << (4 - shift)) & 0x10101010 * ((1 << bits) - 1);
    return split((words[word] >> 4 * half & NIBBLES) | top);
}

// One run of the rows from lane `first` on, as the sums of `fold_pair`.
INLINE void fold_run(const u8* tile, int first, int run, const Terms* terms, const HighBits* high,
                     Split sums[RUN_QUADS]) {
    i32v words[8];
    read_words(tile, 64, first, 16 * run, words);
    if (CODE_BITS == 8) read_words(tile + LOW_PART_BYTES, 64, first, 16 * run, words + 4);
    EACH(q, RUN_QUADS) {
        const Split levels = levels_of(words, high, run, q);
        sums[q].even = fold_pair(levels.even, terms, run * RUN_COLUMNS + 4 * q);
        sums[q].odd = fold_pair(levels.odd, terms, run * RUN_COLUMNS + 4 * q + 1);
    }
}
