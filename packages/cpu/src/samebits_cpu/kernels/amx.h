// A panel times 16 tokens at once, on the matrix registers of Intel's AMX.
//
// Each block of x has its own multiplier, so the sums leave those registers after every block. The
// vector unit scales one group's sums while the matrix unit works on the next.
#pragma once
#include "tiles.h"

#define MATRIX_TOKENS 16
#define MATRIX_BYTES 64

#define ON_ROWS(text, at, pitch) __asm__ volatile(text : : "r"(at), "r"((i64)(pitch)) : "memory")
#define LOAD_MATRIX(number, from, pitch) ON_ROWS("tileloadd (%0,%1), %%tmm" #number, from, pitch)
#define STORE_MATRIX(number, to) ON_ROWS("tilestored %%tmm" #number ", (%0,%1)", to, MATRIX_BYTES)

// Registers 0 and 1 have the halves of x's block. x is signed, and the panel is not.
#define MULTIPLY_VECTOR(sums, quads)                          \
    do {                                                      \
        __asm__ volatile("tilezero %tmm" #sums);              \
        LOAD_MATRIX(2, quads, MATRIX_BYTES);                  \
        __asm__ volatile("tdpbsud %tmm2, %tmm0, %tmm" #sums); \
        LOAD_MATRIX(3, quads + TILE_QUADS / 2, MATRIX_BYTES); \
        __asm__ volatile("tdpbsud %tmm3, %tmm1, %tmm" #sums); \
    } while (0)

INLINE void take_matrices(void) {
    static const struct {
        u8 palette, reserved[15];
        u16 row_bytes[16];
        u8 rows[16];
    } shapes = {1, {}, {[0 ... 7] = MATRIX_BYTES}, {[0 ... 7] = MATRIX_TOKENS}};
    __asm__ volatile("ldtilecfg %0" : : "m"(shapes));
}

// Until then, the system saves 8 KB more whenever it switches threads.
INLINE void release_matrices(void) { __asm__ volatile("tilerelease"); }

typedef struct {
    i32v codes[MATRIX_TOKENS][2];
} Group;

// Tokens may lie anywhere, and those of a dense x would all fall into one set of the cache.
INLINE void gather_group(const i8* codes, const i64* blocks, Group* group) {
    UNROLL_BY(4) for (int i = 0; i < MATRIX_TOKENS; ++i)
        EACH(half, 2) {
            const i8* from = codes + blocks[i] * TILE_COLUMNS + half * MATRIX_BYTES;
            group->codes[i][half] = READ(i32v, from);
            __builtin_prefetch(from + TILE_COLUMNS, 0, 2);
        }
}

// `codes` and `multipliers` start at this block of token 0. `blocks` is padded by two whole groups.
OUTLINE void multiply_matrices(const i32v panel[4][TILE_QUADS], const i8* codes,
                               const i32* multipliers, const i64* blocks, i64 tokens,
                               i32v sums[][4]) {
    Group groups[2];
    i32v dots[4][MATRIX_TOKENS];
    gather_group(codes, blocks, &groups[0]);
    for (i64 first = 0, turn = 0; first < tokens + MATRIX_TOKENS;
         first += MATRIX_TOKENS, turn ^= 1) {
        if (first < tokens) {
            LOAD_MATRIX(0, &groups[turn].codes[0][0], TILE_COLUMNS);
            LOAD_MATRIX(1, &groups[turn].codes[0][1], TILE_COLUMNS);
        }
#define SCALE_QUARTER(quarter)                                                    \
    if (first) EACH(i, 4) {                                                       \
            const i64 own = 4 * quarter + i, token = first - MATRIX_TOKENS + own; \
            const i32 multiplier = multipliers[blocks[token]];                    \
            EACH(v, 4) sums[token][v] += dots[v][own] * multiplier;               \
        }
        if (first < tokens) MULTIPLY_VECTOR(4, panel[0]);
        SCALE_QUARTER(0);
        if (first < tokens) MULTIPLY_VECTOR(5, panel[1]);
        SCALE_QUARTER(1);
        if (first < tokens) MULTIPLY_VECTOR(6, panel[2]);
        SCALE_QUARTER(2);
        if (first < tokens) MULTIPLY_VECTOR(7, panel[3]);
        SCALE_QUARTER(3);
        if (first >= tokens) break;
        gather_group(codes, blocks + first + MATRIX_TOKENS, &groups[turn ^ 1]);
        STORE_MATRIX(4, dots[0]);
        STORE_MATRIX(5, dots[1]);
        STORE_MATRIX(6, dots[2]);
        STORE_MATRIX(7, dots[3]);
    }
}
