#version 450
// Expands a weight to tiles of w8 itself, so that a product of many tokens folds it only once.
// A thread takes one pair of runs in each of TURNS neighbouring row tiles.
#include "types.glsl"

CONSTANT(0) uint TURNS = 1u;

#define EACH_INPUT(DO) DO(0, WEIGHT) DO(1, ROW_FACTORS)
#define EACH_OUTPUT(DO) DO(2, OUT)
#define ARGUMENTS uint n, k_tile_bytes, out_pitch, table_words[4]
#include "memory.glsl"
#include "floats.glsl"
#include "scales.glsl"
#include "folding.glsl"

layout(local_size_x = THREADS) in;

void main() {
    uint own = gl_LocalInvocationIndex, row = own % TILE_PAIRS / TILE_RUNS, run = own % TILE_RUNS;
    uint row_tiles = CEIL_DIV(n, TILE_ROWS),
         groups = CEIL_DIV(row_tiles, THREADS / TILE_PAIRS * TURNS);
    uint k_tile = gl_WorkGroupID.x / groups;
    uint first = (gl_WorkGroupID.x % groups * THREADS + own) / TILE_PAIRS * TURNS;
    Pair pairs[TURNS];
    vec2 factors[TURNS];
    UNROLL for (uint turn = 0u; turn < TURNS; ++turn) {
        pairs[turn] = load_pair(tile_at(k_tile, first + turn), row, run);
        factors[turn] = load_pair_factors(0u, first + turn, row);
    }
    share_levels(THREADS);
    barrier();
    UNROLL for (uint turn = 0u; turn < TURNS; ++turn) {
        if (first + turn >= row_tiles) continue;
        uint tile = address_of(OUT, k_tile * out_pitch + (first + turn) * PART_BYTES(8u));
        EACH_QUAD {
            uint at = right * PART_BYTES(4u) + 16u * (own % TILE_PAIRS + lower * TILE_PAIRS);
            write_aligned(OUT, tile + at, 16u,
                          fold_quad(pairs[turn], Quad(row, run, lower, right), factors[turn]));
        }
    }
}
