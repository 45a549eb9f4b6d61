// A folded x as the prefill kernels read it: exactly as it will lie in shared memory.
//
//     [tile of TOKENS slots][block] { codes[slot][128 bytes], ratios[slot] }
//
// A ratio is the block's multiplier over the next block's, modulo 2^32 (folded_matmul.sum). After
// the last block of a split of K, it is the multiplier itself. A slot without a token holds
// anything.
#pragma once

constexpr int RATIOS_START = TOKENS * FOLD_BLOCK_ELEMS, X_TILE_BYTES = RATIOS_START + 4 * TOKENS;

// For a packed weight, chunk j has word j of each of the four runs, which is the order of
// FoldedCodes. The swizzle is the one that wgmma knows, and it keeps ldmatrix free of bank
// conflicts too.
DEVICE int chunk_start(int slot, int j) { return slot * FOLD_BLOCK_ELEMS + (j ^ slot % 8) * 16; }
