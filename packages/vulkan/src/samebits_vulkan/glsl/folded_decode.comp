#version 450
// The folded matmul by cooperative matrices, for few tokens (folded_matrices.glsl).
//
// Each subgroup takes one slice of K, and synchronizes with no other until the slices meet at the
// end. A step is one block. Its x passes through the subgroup's cells and stays in matrices, and
// then its tiles of rows pass through the same cells one by one.
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_basic : require
#extension GL_EXT_shader_explicit_arithmetic_types_int8 : require
#include "types.glsl"

#define STEP_ELEMS FOLD_BLOCK_ELEMS
#define SUM_CELLS (MMA_TOKENS * (ROWS / 4u + 1u))
#define CELL_COUNT (K_SLICES * LARGER(TILE_ROWS * PITCH, SUM_CELLS))
#define FACTOR_COUNT (K_SLICES * TOKENS)
#include "folded_matrices.glsl"

const uint LANES = GROUP_THREADS / K_SLICES, TILES = ROWS / TILE_ROWS;
const uint TILE_MMAS = TILE_ROWS / MMA_ROWS, TOKEN_MMAS = TOKENS / MMA_TOKENS;
// Lanes share out a tile's pairs, a matrix' quads of x and the multipliers by turns. Where there
// are more lanes than items, the rest load one again and do not stage it.
const uint PAIR_TURNS = CEIL_DIV(TILE_PAIRS, LANES), X_ITEMS = MMA_TOKENS * STEP_QUADS;
const uint X_TURNS = CEIL_DIV(X_ITEMS, LANES), TOKEN_TURNS = CEIL_DIV(TOKENS, LANES);

Pair next_pairs[TILES][PAIR_TURNS];
uvec4 next_x[TOKEN_MMAS][X_TURNS];
uint next_multipliers[TOKEN_TURNS];
vec2 row_factors[TILES][PAIR_TURNS];
Right x[TOKEN_MMAS][STEP_MMAS];
Sums dots[TOKEN_MMAS], sums[TILES * TILE_MMAS][TOKEN_MMAS];

// The remainder tells the compiler how large a lane's number is.
uint item(uint turn) { return turn * LANES + gl_SubgroupInvocationID % LANES; }
uint pair_row(uint turn) { return item(turn) / TILE_RUNS % PAIR_ROWS; }
uint pair_run(uint turn) { return item(turn) % TILE_RUNS; }
uint own_line() { return gl_SubgroupID * TILE_ROWS; }

// All of a step at once. If each tile asked for its own as it went, waiting for one tile's loads
// would also wait for the later ones of the tile before it.
void fetch(uint block) {
    EACH(j, TOKEN_MMAS)
        EACH(turn, X_TURNS) {
            next_x[j][turn] = load_x(x_row(j * MMA_TOKENS + item(turn) / STEP_QUADS),
                                     block * BLOCK_QUADS + item(turn) % STEP_QUADS);
        }
    EACH(turn, TOKEN_TURNS) next_multipliers[turn] = load_multiplier(x_row(item(turn)), block);
    EACH(tile, TILES)
        EACH(turn, PAIR_TURNS) {
            next_pairs[tile][turn] =
                load_pair(own_tile_at(block, tile), pair_row(turn), pair_run(turn));
        }
}

void add_products(uint line, uint mma) {
    Left w = load_weights(line, mma);
    EACH(j, TOKEN_MMAS) dots[j] = coopMatMulAdd(w, x[j][mma], dots[j]);
}

void multiply_tile(uint tile) {
    EACH(i, TILE_MMAS) {
        EACH(j, TOKEN_MMAS) dots[j] = Sums(0);
        EACH_MATRIX(mma, STEP_MMAS, add_products(own_line() + i * MMA_ROWS, mma));
        EACH(j, TOKEN_MMAS) {
            Sums multipliers = load_token_factors(gl_SubgroupID * TOKENS + j * MMA_TOKENS);
            sums[tile * TILE_MMAS + i][j] += dots[j] * multipliers;
        }
    }
}

// A block past K has multipliers of 0.
void add_step(uint block) {
    EACH(j, TOKEN_MMAS) {
        subgroup_barrier();
        EACH(turn, X_TURNS) {
            if (item(turn) < X_ITEMS)
                stage_quad(own_line() + item(turn) / STEP_QUADS, item(turn) % STEP_QUADS,
                           next_x[j][turn]);
        }
        subgroup_barrier();
        EACH(mma, STEP_MMAS) x[j][mma] = load_tokens(own_line(), mma);
    }
    EACH(turn, TOKEN_TURNS) {
        if (item(turn) < TOKENS)
            token_factors[gl_SubgroupID * TOKENS + item(turn)] =
                block < k_tiles ? int(next_multipliers[turn]) : 0;
    }
    Pair pairs[TILES][PAIR_TURNS];
    EACH(tile, TILES)
        EACH(turn, PAIR_TURNS) pairs[tile][turn] = next_pairs[tile][turn];
    if (block + K_SLICES < k_tiles) fetch(block + K_SLICES);
    EACH(tile, TILES) {
        subgroup_barrier();
        EACH(turn, PAIR_TURNS) {
            if (item(turn) < TILE_PAIRS)
                stage_pair(own_line(), pairs[tile][turn], pair_row(turn), pair_run(turn),
                           row_factors[tile][turn]);
        }
        subgroup_barrier();
        multiply_tile(tile);
    }
}

// The slices meet in the cells, where a thread adds four rows of all.
void store_tokens(uint which) {
    const uint QUADS = ROWS / 4u;
    barrier();
    EACH(i, TILES * TILE_MMAS)
        EACH(j, TOKEN_MMAS) {
            if (j == which)
                coopMatStore(sums[i][j], cells, gl_SubgroupID * SUM_CELLS + i * MMA_ROWS / 4u,
                             QUADS + 1u, COLUMN_MAJOR);
        }
    barrier();
    [[dont_unroll]] for (uint at = gl_LocalInvocationIndex; at < MMA_TOKENS * QUADS;
                         at += GROUP_THREADS) {
        uvec4 sum = uvec4(0u);
        EACH(slice, K_SLICES) sum += cells[slice * SUM_CELLS + at + at / QUADS];
        store_results(which * MMA_TOKENS + at / QUADS, at % QUADS * 4u, sum);
    }
}

void main() {
    if (!find_tile()) return;
    fetch(min(gl_SubgroupID, k_tiles - 1u));
    EACH(tile, TILES)
        EACH(turn, PAIR_TURNS) row_factors[tile][turn] = load_own_factors(tile, pair_row(turn));
    share_factors();
    barrier();
    EACH(i, TILES * TILE_MMAS)
        EACH(j, TOKEN_MMAS) sums[i][j] = Sums(0);
    // All take equally many steps, for the sake of subgroup_barrier.
    [[dont_unroll]] for (uint first = 0u; first < k_tiles; first += K_SLICES)
        add_step(first + gl_SubgroupID);
    [[dont_unroll]] for (uint j = 0u; j < TOKEN_MMAS; ++j)
        store_tokens(j);
}
