#version 450
// Expands a weight to tiles of w8 itself, so that a product of many tokens folds it only once.
// A thread takes one pair of runs.
#include "types.glsl"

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
    uint row_tiles = CEIL_DIV(n, TILE_ROWS), groups = CEIL_DIV(row_tiles, THREADS / TILE_PAIRS);
    uint k_tile = gl_WorkGroupID.x / groups;
    uint row_tile = (gl_WorkGroupID.x % groups * THREADS + own) / TILE_PAIRS;
    Pair pair = load_pair(tile_at(k_tile, row_tile), row, run);
    vec2 factors = load_pair_factors(0u, row_tile, row);
    share_levels(THREADS);
    barrier();
    if (row_tile >= row_tiles) return;
    uint tile = address_of(OUT, k_tile * out_pitch + row_tile * PART_BYTES(8u));
    EACH_QUAD {
        uint at = right * PART_BYTES(4u) + 16u * (own % TILE_PAIRS + lower * TILE_PAIRS);
        write_aligned(OUT, tile + at, 16u, fold_quad(pair, Quad(row, run, lower, right), factors));
    }
}
