// What the folded shaders on int8 cooperative matrices share. They take whatever shape and subgroup
// size the device has.
//
// Vulkan does not say which thread holds which element of a matrix. So w8 and x go to shared
// memory, a line for each row or token, and matrices are loaded from there. The including shader
// defines STEP_ELEMS, the columns of a line, and CELL_COUNT and FACTOR_COUNT, the sizes of that
// memory.
#define BYTE_VECTORS
#include "folded_product.glsl"

CONSTANT(4) uint MMA_ROWS = 16u;
CONSTANT(5) uint MMA_TOKENS = 16u;
CONSTANT(6) uint MMA_ELEMS = 32u;
#include "cooperative.glsl"

// A matrix must start at a cell, so one that is only 8 columns wide gets a cell to itself. The odd
// pitch avoids bank conflicts. At the end, the cells take the sums.
const uint CELL_ELEMS = MMA_ELEMS < 16u ? 8u : 16u, PITCH = STEP_ELEMS / CELL_ELEMS + 1u;
const uint STEP_QUADS = STEP_ELEMS / 16u, STEP_MMAS = STEP_ELEMS / MMA_ELEMS;
shared uvec4 cells[CELL_COUNT];
shared int token_factors[SHARED_WORDS(FACTOR_COUNT)];

void stage_quad(uint line, uint quad, uvec4 codes) {
    uint cell = line * PITCH + quad * (16u / CELL_ELEMS);
    cells[cell] = codes;
    if (CELL_ELEMS == 8u) cells[cell + 1u] = codes.zwxy;
}

// For a tile whose first row is at `line`.
void stage_pair(uint line, Pair pair, uint row, uint run, vec2 row_factors) {
    EACH_QUAD
        stage_quad(line + row + lower * PAIR_ROWS, 2u * run % STEP_QUADS + right,
                   fold_quad(pair, Quad(row, run, lower, right), row_factors));
}

// These two are for a step's product number `mma`.
Left load_weights(uint line, uint mma) {
    Left w;
    coopMatLoad(w, cells, line * PITCH + mma * (MMA_ELEMS / CELL_ELEMS), PITCH, ROW_MAJOR);
    return w;
}

Right load_tokens(uint line, uint mma) {
    Right x;
    coopMatLoad(x, cells, line * PITCH + mma * (MMA_ELEMS / CELL_ELEMS), PITCH, COLUMN_MAJOR);
    return x;
}

// With a stride of 0, each row has the same factors, one for each token.
Sums load_token_factors(uint first) {
    Sums factors;
    coopMatLoad(factors, token_factors, first, 0u, ROW_MAJOR);
    return factors;
}
