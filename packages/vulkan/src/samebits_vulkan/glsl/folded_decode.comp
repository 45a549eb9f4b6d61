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
#define CELL_COUNT (K_SLICES * TILE_ROWS * PITCH)
#define FACTOR_COUNT (K_SLICES * TOKENS)
#include "folded_matrices.glsl"
#include "folded_totals.glsl"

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
            next_pairs[tile][turn] = load_pair(tile_at(block, first_row / TILE_ROWS + tile),
                                               pair_row(turn), pair_run(turn));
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

// The slices meet in the cells, where each thread adds a few words of all.
void add_slices(uint i, uint j) {
    const uint QUADS = MMA_ROWS / 4u + 1u, WORDS = MMA_ROWS * MMA_TOKENS;
    barrier();
    coopMatStore(sums[i][j], cells, own_line() * PITCH, QUADS, COLUMN_MAJOR);
    barrier();
    EACH(turn, CEIL_DIV(WORDS, GROUP_THREADS)) {
        uint word = turn * GROUP_THREADS + gl_LocalInvocationIndex % GROUP_THREADS, sum = 0u;
        uint token = word / MMA_ROWS, row = word % MMA_ROWS;
        if (word >= WORDS) continue;
        uint cell = token * QUADS + row / 4u;
        EACH(slice, K_SLICES) sum += cells[slice * TILE_ROWS * PITCH + cell][row % 4u];
        totals[(j * MMA_TOKENS + token) * ROWS + i * MMA_ROWS + row] = sum;
    }
}

void main() {
    find_tile();
    fetch(min(gl_SubgroupID, k_tiles - 1u));
    EACH(tile, TILES)
        EACH(turn, PAIR_TURNS) {
            row_factors[tile][turn] =
                load_pair_factors(0u, first_row / TILE_ROWS + tile, pair_row(turn));
        }
    share_factors(0u, true);
    barrier();
    EACH(i, TILES * TILE_MMAS)
        EACH(j, TOKEN_MMAS) sums[i][j] = Sums(0);
    // All take equally many steps, for the sake of subgroup_barrier.
    [[dont_unroll]] for (uint first = 0u; first < k_tiles; first += K_SLICES)
        add_step(first + gl_SubgroupID);
    EACH(i, TILES * TILE_MMAS)
        EACH(j, TOKEN_MMAS) add_slices(i, j);
    store_totals();
}
