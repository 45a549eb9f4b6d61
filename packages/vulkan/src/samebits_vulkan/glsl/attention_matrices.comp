#version 450
// The products of attention_tiles.glsl by int8 cooperative matrices, of whatever shape the device
// has.
//
// A subgroup takes a few keys, and then a few columns of the values, for all the rows. So no two
// read the same part of the cache, and its matrices are loaded from there directly. The host sees
// to it that a page has a multiple of MMA_ELEMS slots.
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_basic : require
#extension GL_EXT_shader_explicit_arithmetic_types_int8 : require
#include "types.glsl"
#include "attention_tiles.glsl"

CONSTANT(5) uint MMA_ROWS = 16u;
CONSTANT(6) uint MMA_COLUMNS = 16u;
CONSTANT(7) uint MMA_ELEMS = 32u;
CONSTANT(8) uint SUBGROUPS = 8u;

#define Sums coopmat<int, gl_ScopeSubgroup, MMA_ROWS, MMA_COLUMNS, gl_MatrixUseAccumulator>
#define Left coopmat<int8_t, gl_ScopeSubgroup, MMA_ROWS, MMA_ELEMS, gl_MatrixUseA>
#define Right coopmat<int8_t, gl_ScopeSubgroup, MMA_ELEMS, MMA_COLUMNS, gl_MatrixUseB>
const int ROW_MAJOR = gl_CooperativeMatrixLayoutRowMajor;
const int COLUMN_MAJOR = gl_CooperativeMatrixLayoutColumnMajor;

const uint ROW_MMAS = ROWS / MMA_ROWS, TURNS = CEIL_DIV(TILE, SUBGROUPS* MMA_COLUMNS);
// A loop's turn takes 16 elements at least, to stay within lavapipe's limit.
const uint STEP_ELEMS = LARGER(MMA_ELEMS, 16u), STEP_MMAS = STEP_ELEMS / MMA_ELEMS;

// The sums are high + (low >> 8).
Sums high[ROW_MMAS], low[ROW_MMAS];

uint first_column(uint turn) { return (turn * SUBGROUPS + gl_SubgroupID) * MMA_COLUMNS; }

Right load_cache(uint word, uint pitch_bytes) {
    Right matrix;
    coopMatLoad(matrix, CACHE_1, word, pitch_bytes / 4u, COLUMN_MAJOR);
    return matrix;
}

// Which thread has which element is unknown, but it is the same for two matrices of one type.
void store_sums(uint column) {
    EACH(r, ROW_MMAS) {
        UNROLL for (int i = 0; i < high[r].length(); ++i)
            high[r][i] += low[r][i] >> 8;
        coopMatStore(high[r], sums, r * MMA_ROWS * SUM_PITCH + column, SUM_PITCH, ROW_MAJOR);
    }
}

// The last product may run past a key's end. What it reads is still on the page, and q is 0 there.
void add_key_products(uint first_word, uint word) {
    Right kh = load_cache(first_word + word, HEAD_ELEMS);
    Right kl = load_cache(first_word + KL_AT / 4u + word, HEAD_ELEMS);
    EACH(r, ROW_MMAS) {
        Left qh, ql;
        coopMatLoad(qh, q_codes, r * MMA_ROWS * Q_PITCH + word, Q_PITCH, ROW_MAJOR);
        coopMatLoad(ql, q_codes, (ROWS + r * MMA_ROWS) * Q_PITCH + word, Q_PITCH, ROW_MAJOR);
        high[r] = coopMatMulAdd(qh, kh, high[r]);
        low[r] = coopMatMulAdd(qh, kl, coopMatMulAdd(ql, kh, low[r]));
    }
}

void add_value_products(uint key, uint column) {
    Right v = load_cache(value_word(key, column), page_size);
    EACH(r, ROW_MMAS) {
        uint at = r * MMA_ROWS * WEIGHT_PITCH + key / 4u;
        Left wh, wl;
        coopMatLoad(wh, weights, at, WEIGHT_PITCH, ROW_MAJOR);
        coopMatLoad(wl, weights, at + ROWS * WEIGHT_PITCH, WEIGHT_PITCH, ROW_MAJOR);
        high[r] = coopMatMulAdd(wh, v, high[r]), low[r] = coopMatMulAdd(wl, v, low[r]);
    }
}

void multiply_keys() {
    EACH(turn, TURNS) {
        uint key = first_column(turn);
        if (key < TILE) {
            EACH(r, ROW_MMAS) high[r] = low[r] = Sums(0);
            for (uint elem = 0u; elem < HEAD_ELEMS; elem += STEP_ELEMS) EACH(j, STEP_MMAS) add_key_products(key_word(key), (elem + j * MMA_ELEMS) / 4u);
            store_sums(key);
        }
    }
}

void multiply_values(uint slab) {
    EACH(turn, TURNS) {
        uint own = first_column(turn), column = slab * TILE + own;
        if (own < TILE && column < HEAD_ELEMS) {
            EACH(r, ROW_MMAS) high[r] = Sums(0), low[r] = Sums(128);
            // Matrices of only 8 columns are emulated on a CPU, where each takes long to compile.
            if (MMA_ELEMS < 16u) {
                [[dont_unroll]] for (uint key = 0u; key < TILE; key += STEP_ELEMS)
                    EACH(j, STEP_MMAS) add_value_products(key + j * MMA_ELEMS, column);
            } else {
                EACH(j, TILE / MMA_ELEMS) add_value_products(j * MMA_ELEMS, column);
            }
            store_sums(own);
        }
    }
}
