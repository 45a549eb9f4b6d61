// x as the prefill matmul reads it. `samebits_cuda.sizes` gives the sizes.
//
// An x tile is TOKENS tokens by X_TILE_ELEMS columns, exactly as it will lie in shared memory, so
// that one bulk copy fetches it. What lies past M or K is zero, and the factors have passed
// matmul.floor.
//
//     [tile of tokens][step of K] {
//         codes[token][128 bytes, swizzled], dx[term][token], sum[term][token] }
#pragma once
#include "tiles.cuh"

static_assert(X_TILE_ELEMS == 2 * K_TILE_ELEMS);
constexpr int X_TILE_TERMS = X_BLOCK_ELEMS ? X_TILE_ELEMS / larger(X_BLOCK_ELEMS, 1) : 0;
constexpr int DX_AT = TOKENS * X_TILE_ELEMS,
              SUMS_AT = DX_AT + X_TILE_TERMS * TOKENS * sizeof(float);
constexpr int X_TILE_BYTES = SUMS_AT + (Minimum::present ? SUMS_AT - DX_AT : 0);

// Of the four codes from `column` on. An MMA takes a lane's octet as two words, 16 bytes apart.
DEVICE int x_tile_byte(int token, int column) {
    const int chunk =
        column / K_TILE_ELEMS * 4 + dot_of(column % K_TILE_ELEMS) * 2 + column / 4 % 2;
    return token * X_TILE_ELEMS + (chunk ^ token % 8) * 16 + quarter_of(column % K_TILE_ELEMS) * 4;
}
