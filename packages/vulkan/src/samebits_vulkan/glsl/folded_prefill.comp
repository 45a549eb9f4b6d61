#version 450
// The folded matmul by cooperative matrices, for many tokens (folded_matrices.glsl).
//
// The whole workgroup stages a step of its tile, and each subgroup multiplies OWN_ROWS by
// OWN_TOKENS of it. There is one accumulator, which holds S so far over the current block's m,
// modulo 2^32 (folded_matmul.sum). So before each block it is multiplied by the last m over the new
// one.
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_basic : require
#extension GL_EXT_shader_explicit_arithmetic_types_int8 : require
#include "types.glsl"

CONSTANT(7) uint OWN_ROWS = 16u;
CONSTANT(8) uint OWN_TOKENS = 16u;
// A block, or half of one.
CONSTANT(9) uint STEP_ELEMS = 128u;

#define SUM_PITCH (ROWS / 4u + 1u)
#define SUM_LINES (TOKENS / OWN_TOKENS * MMA_TOKENS)
#define CELL_COUNT LARGER(((ROWS + TOKENS) * PITCH), (SUM_LINES * SUM_PITCH))
#define FACTOR_COUNT TOKENS
#include "folded_matrices.glsl"

const uint ROW_MMAS = OWN_ROWS / MMA_ROWS, TOKEN_MMAS = OWN_TOKENS / MMA_TOKENS;
const uint BLOCK_STEPS = FOLD_BLOCK_ELEMS / STEP_ELEMS, STEP_RUNS = STEP_ELEMS / RUN;
// Threads share out a step's pairs and its quads of x by turns. The first TOKENS take a multiplier.
const uint PAIRS = ROWS / 2u * STEP_RUNS, PAIR_TURNS = CEIL_DIV(PAIRS, GROUP_THREADS);
const uint X_ITEMS = TOKENS * STEP_QUADS, X_TURNS = CEIL_DIV(X_ITEMS, GROUP_THREADS);

Pair next_pairs[PAIR_TURNS];
uvec4 next_x[X_TURNS];
uint multiplier, next_multiplier;
vec2 row_factors[PAIR_TURNS];
Sums sums[ROW_MMAS][TOKEN_MMAS];

// The remainder tells the compiler how large a thread's number is.
uint item(uint turn) { return turn * GROUP_THREADS + gl_LocalInvocationIndex % GROUP_THREADS; }
uint pair_tile(uint turn) { return item(turn) / (PAIR_ROWS * STEP_RUNS); }
uint pair_row(uint turn) { return item(turn) / STEP_RUNS % PAIR_ROWS; }
uint pair_run(uint turn, uint part) { return part * STEP_RUNS + item(turn) % STEP_RUNS; }

// Where a subgroup's share starts in the tile.
uint own_row() { return gl_SubgroupID % (ROWS / OWN_ROWS) * OWN_ROWS; }
uint own_token() { return gl_SubgroupID / (ROWS / OWN_ROWS) * OWN_TOKENS; }

// Of an odd number, modulo 2^32. The guess has 5 right bits, and each step of Newton's doubles
// them.
uint odd_inverse(uint odd) {
    uint guess = 3u * odd ^ 2u;
    EACH(i, 3u) guess *= 2u - odd * guess;
    return guess;
}

// A step is one part of a block.
void fetch(uint block, uint part) {
    uint step = block * BLOCK_STEPS + part;
    EACH(turn, PAIR_TURNS) {
        uint tile = own_tile_at(block, pair_tile(turn));
        next_pairs[turn] = load_pair(tile, pair_row(turn), pair_run(turn, part));
    }
    EACH(turn, X_TURNS) {
        next_x[turn] =
            load_x(x_row(item(turn) / STEP_QUADS), step * STEP_QUADS + item(turn) % STEP_QUADS);
    }
    if (part == 0u) next_multiplier = load_multiplier(x_row(item(0u) % TOKENS), block);
}

void stage(uint part) {
    EACH(turn, PAIR_TURNS) {
        if (item(turn) < PAIRS)
            stage_pair(pair_tile(turn) * TILE_ROWS, next_pairs[turn], pair_row(turn),
                       pair_run(turn, part), row_factors[turn]);
    }
    EACH(turn, X_TURNS) {
        if (item(turn) < X_ITEMS)
            stage_quad(ROWS + item(turn) / STEP_QUADS, item(turn) % STEP_QUADS, next_x[turn]);
    }
    if (item(0u) < TOKENS && part == 0u) {
        token_factors[item(0u)] = int(multiplier * odd_inverse(next_multiplier));
        multiplier = next_multiplier;
    }
}

void rescale() {
    EACH(j, TOKEN_MMAS) {
        Sums factors = load_token_factors(own_token() + j * MMA_TOKENS);
        EACH(i, ROW_MMAS) sums[i][j] = sums[i][j] * factors;
    }
}

void add_products(uint mma) {
    Left w[ROW_MMAS];
    Right x[TOKEN_MMAS];
    EACH(i, ROW_MMAS) w[i] = load_weights(own_row() + i * MMA_ROWS, mma);
    EACH(j, TOKEN_MMAS) x[j] = load_tokens(ROWS + own_token() + j * MMA_TOKENS, mma);
    EACH(i, ROW_MMAS)
        EACH(j, TOKEN_MMAS) sums[i][j] = coopMatMulAdd(w[i], x[j], sums[i][j]);
}

// One matrix' worth of each subgroup's tokens, by way of the cells.
void store_tokens(uint which) {
    barrier();
    uint first = own_token() / OWN_TOKENS * MMA_TOKENS * SUM_PITCH + own_row() / 4u;
    EACH(i, ROW_MMAS)
        EACH(j, TOKEN_MMAS) {
            if (j == which)
                coopMatStore(sums[i][j], cells, first + i * MMA_ROWS / 4u, SUM_PITCH, COLUMN_MAJOR);
        }
    barrier();
    [[dont_unroll]] for (uint at = item(0u); at < SUM_LINES * ROWS / 4u; at += GROUP_THREADS) {
        uint line = at / (ROWS / 4u), quad = at % (ROWS / 4u);
        store_results(line / MMA_TOKENS * OWN_TOKENS + which * MMA_TOKENS + line % MMA_TOKENS,
                      4u * quad, cells[line * SUM_PITCH + quad]);
    }
}

void main() {
    if (!find_tile()) return;
    fetch(0u, 0u);
    EACH(turn, PAIR_TURNS) row_factors[turn] = load_own_factors(pair_tile(turn), pair_row(turn));
    share_factors();
    barrier();
    multiplier = 1u;
    EACH(i, ROW_MMAS)
        EACH(j, TOKEN_MMAS) sums[i][j] = Sums(0);
    stage(0u);
    // What is fetched is staged in the same turn. NVIDIA's compiler copies what outlives a turn,
    // and so waits for it. The last turn fetches its block again, and keeps its multiplier.
    [[dont_unroll]] for (uint block = 0u; block < k_tiles; ++block) {
        EACH(part, BLOCK_STEPS) {
            uint next = block + (part + 1u) / BLOCK_STEPS, next_part = (part + 1u) % BLOCK_STEPS;
            fetch(min(next, k_tiles - 1u), next_part);
            barrier();
            if (part == 0u) rescale();
            EACH_MATRIX(mma, STEP_MMAS, add_products(mma));
            barrier();
            stage(next_part);
        }
    }
    if (item(0u) < TOKENS) token_factors[item(0u)] = int(multiplier);
    barrier();
    rescale();
    [[dont_unroll]] for (uint j = 0u; j < TOKEN_MMAS; ++j)
        store_tokens(j);
}
