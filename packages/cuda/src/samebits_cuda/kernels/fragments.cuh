// x as the decode matmul reads it best, where it is quantized for that matmul alone.
//
// A fragment is 8 tokens by one step of K, in the order of the lanes, so that its loads are
// coalesced and nothing is shuffled. What lies past M or K is zero, and the factors have passed
// matmul.floor.
//
//     [8 tokens][step] {
//         codes[K tile][lane][dot][octet], dx[t][term][token 2t + i], sum[t][term][i] }
#pragma once
#include "memory.cuh"
#include "tiles.cuh"

// A step is one K tile, or two where a block spans two.
constexpr int STEP_ELEMS = larger(K_TILE_ELEMS, X_BLOCK_ELEMS),
              STEP_K_TILES = STEP_ELEMS / K_TILE_ELEMS;
constexpr int STEP_DOTS = 2 * STEP_K_TILES, STEP_TERMS = SMALL_BLOCKS ? 2 : 1;

using FragmentFactors = Chunk<2 * STEP_TERMS * sizeof(float)>;

struct Fragment {
    Chunk<2 * OCTET> codes[STEP_K_TILES][WARP];
    FragmentFactors factors[Minimum::present ? 2 : 1][4];
};

// The steps of K, in whole turns of the matmul.
DEVICE u32 fragment_steps(i64 k) { return ceil_div(u32(k), 2 * K_TILE_ELEMS) * (2 / STEP_K_TILES); }
