// The folded matmul by dot products of four bytes. The including shader defines `dot4`.
//
// A thread folds a pair of runs in its registers, in each tile of its slice of K, and multiplies it
// by TOKENS tokens. So 32 neighbours load one whole tile. No subgroup operation is used.
#include "folded_product.glsl"
#include "dot16.glsl"

// A step has so many tiles. They may be asked for while the last ones are used, which takes
// registers that could otherwise serve more threads.
CONSTANT(4) uint STEP_TILES = 1u;
CONSTANT(5) bool PREFETCHES = true;

// This thread's place in the workgroup's tile.
uint row_tile, row, run;
Pair next_pairs[STEP_TILES];
uvec2 sums[TOKENS];
// Where the slices of K meet. S is an integer, so they may add to it in any order.
shared uint totals[TOKENS * ROWS];

// A barrier must follow.
void start_totals() {
    [[dont_unroll]] for (uint own = gl_LocalInvocationIndex; own < TOKENS * ROWS;
                         own += GROUP_THREADS) {
        uint token = out_row(own / ROWS), row = min(first_row + own % ROWS, n - 1u);
        totals[own] = 0u;
        if (k_tiles == 0u) totals[own] = load_word(SUMS, token * out_pitch + row);
    }
}

void add_to_total(uint token, uint row, uint sum) { atomicAdd(totals[token * ROWS + row], sum); }

// Every thread must call it.
void store_totals() {
    barrier();
    [[dont_unroll]] for (uint at = 4u * gl_LocalInvocationIndex; at < TOKENS * ROWS;
                         at += 4u * GROUP_THREADS) {
        store_results(at / ROWS, at % ROWS,
                      uvec4(totals[at], totals[at + 1u], totals[at + 2u], totals[at + 3u]));
    }
}

void fetch(uint first) {
    UNROLL for (uint i = 0u; i < STEP_TILES; ++i)
        next_pairs[i] = load_pair(own_tile_at(min(first + i, k_tiles - 1u), row_tile), row, run);
}

void add_step(uint first, vec2 row_factors) {
    Pair pairs[STEP_TILES];
    if (!PREFETCHES) fetch(first);
    uvec4 x[STEP_TILES][TOKENS][2];
    uint multipliers[STEP_TILES][TOKENS];
    UNROLL for (uint i = 0u; i < STEP_TILES; ++i) {
        uint block = min(first + i, k_tiles - 1u);
        pairs[i] = next_pairs[i];
        UNROLL for (uint t = 0u; t < TOKENS; ++t) {
            x[i][t][0] = load_x(x_row(t), block * BLOCK_QUADS + 2u * run);
            x[i][t][1] = load_x(x_row(t), block * BLOCK_QUADS + 2u * run + 1u);
            multipliers[i][t] = load_multiplier(x_row(t), block);
        }
    }
    if (PREFETCHES && first + K_SLICES * STEP_TILES < k_tiles) fetch(first + K_SLICES * STEP_TILES);
    UNROLL for (uint i = 0u; i < STEP_TILES; ++i) {
        uvec4 w[2][2];
        EACH_QUAD w[lower][right] = fold_quad(pairs[i], Quad(row, run, lower, right), row_factors);
        UNROLL for (uint t = 0u; t < TOKENS; ++t) {
            ivec2 dots = ivec2(0);
            EACH_QUAD dots[lower] = dot16(w[lower][right], x[i][t][right], dots[lower]);
            sums[t] += uvec2(dots) * (first + i < k_tiles ? multipliers[i][t] : 0u);
        }
    }
}

void main() {
    if (!find_tile()) return;
    uint own = gl_LocalInvocationIndex, team = own / TILE_PAIRS;
    row_tile = team / K_SLICES, row = own % TILE_PAIRS / TILE_RUNS, run = own % TILE_RUNS;
    uint start = team % K_SLICES * STEP_TILES;
    vec2 row_factors = vec2(0.0);
    if (start < k_tiles) {
        if (PREFETCHES) fetch(start);
        row_factors = load_own_factors(row_tile, row);
    }
    start_totals();
    share_factors();
    if (HAS_TABLE || FLOAT_LEVELS) barrier();

    UNROLL for (uint t = 0u; t < TOKENS; ++t)
        sums[t] = uvec2(0u);
    [[dont_unroll]] for (uint first = start; first < k_tiles; first += K_SLICES * STEP_TILES)
        add_step(first, row_factors);
    barrier();
    UNROLL for (uint t = 0u; t < TOKENS; ++t) {
        add_to_total(t, row_tile * TILE_ROWS + row, sums[t].x);
        add_to_total(t, row_tile * TILE_ROWS + row + PAIR_ROWS, sums[t].y);
    }
    store_totals();
}
