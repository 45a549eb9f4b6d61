#version 450
// matmul by cooperative matrices, for many tokens (matrices.glsl).
//
// The whole workgroup unpacks a step of its tile, and each subgroup multiplies OWN_ROWS by
// OWN_TOKENS of it. The slices come one after the other.
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_basic : require
#extension GL_EXT_shader_explicit_arithmetic_types_int8 : require
#include "types.glsl"

CONSTANT(9) uint OWN_ROWS = 16u;
CONSTANT(10) uint OWN_TOKENS = 16u;

#define TEAM_THREADS GROUP_THREADS
#define SUBGROUPS (ROWS / OWN_ROWS * (TOKENS / OWN_TOKENS))
#define FACTOR_LINES (ROWS + TOKENS)
#define SUM_CELLS (OWN_ROWS * MMA_TOKENS / 4u)
#define CELL_COUNT LARGER((FACTOR_LINES * PITCH), (SUBGROUPS * SUM_CELLS))
#include "matrices.glsl"

const uint ROW_MMAS = OWN_ROWS / MMA_ROWS, TOKEN_MMAS = OWN_TOKENS / MMA_TOKENS;
const uint ROW_ITEMS = ROWS * STEP_CHUNKS, ROW_TURNS = CEIL_DIV(ROW_ITEMS, TEAM_THREADS);

#define EACH_MMA \
    UNROLL for (uint i = 0u; i < ROW_MMAS; ++i) UNROLL for (uint j = 0u; j < TOKEN_MMAS; ++j)

StoredChunk next_chunks[ROW_TURNS];
Sums(int) dots[ROW_MMAS][TOKEN_MMAS];
Sums(float) slice_sums[ROW_MMAS][TOKEN_MMAS], totals[ROW_MMAS][TOKEN_MMAS];

// Where a subgroup's share starts in the tile.
uint own_row(uint subgroup) { return subgroup % (ROWS / OWN_ROWS) * OWN_ROWS; }
uint own_token(uint subgroup) { return subgroup / (ROWS / OWN_ROWS) * OWN_TOKENS; }
uint row_line(uint i) { return own_row(gl_SubgroupID) + i * MMA_ROWS; }
uint token_line(uint j) { return ROWS + own_token(gl_SubgroupID) + j * MMA_TOKENS; }

void fetch(uint step) {
    UNROLL for (uint turn = 0u; turn < ROW_TURNS; ++turn)
        next_chunks[turn] = fetch_chunk(0u, turn);
    fetch_x(step);
}

void stage(uint step) {
    UNROLL for (uint turn = 0u; turn < ROW_TURNS; ++turn) {
        if (has_item(turn, ROW_ITEMS)) stage_chunk(uvec2(0u), step, turn, next_chunks[turn]);
    }
    stage_x(uvec2(ROWS), step);
}

void add_products(uint column, uint part) {
    Weights w[ROW_MMAS];
    Tokens x[TOKEN_MMAS];
    UNROLL for (uint i = 0u; i < ROW_MMAS; ++i)
        w[i] = load_weights(row_line(i), column);
    UNROLL for (uint j = 0u; j < TOKEN_MMAS; ++j)
        x[j] = load_tokens(token_line(j), column, part);
    EACH_MMA dots[i][j] = coopMatMulAdd(w[i], x[j], dots[i][j]);
}

void multiply() {
    EACH_PART {
        if (!WHOLE_ROW) EACH_MMA dots[i][j] = Sums(int)(0);
        EACH_PRODUCT(term, add_products(column, part));
        if (WHOLE_ROW) continue;
        EACH_MMA add_terms(slice_sums[i][j], dots[i][j], term, part, row_line(i), token_line(j));
    }
}

// One matrix' worth of each subgroup's tokens, by way of the cells.
void store_tokens(uint which, uint part) {
    barrier();
    EACH_MMA
        if (j == which) {
            uint at = gl_SubgroupID * SUM_CELLS + i * MMA_ROWS / 4u;
            if (WHOLE_ROW)
                coopMatStore(dots[i][j], cells, at, OWN_ROWS / 4u, COLUMN_MAJOR);
            else
                coopMatStore(totals[i][j], cells, at, OWN_ROWS / 4u, COLUMN_MAJOR);
        }
    barrier();
    [[dont_unroll]] for (uint at = gl_LocalInvocationIndex; at < SUBGROUPS * SUM_CELLS;
                         at += GROUP_THREADS) {
        uint subgroup = at / SUM_CELLS, element = at % SUM_CELLS * 4u;
        store_results(first_token + own_token(subgroup) + which * MMA_TOKENS + element / OWN_ROWS,
                      part, first_row + own_row(subgroup) + element % OWN_ROWS, cells[at]);
    }
}

// Sums that are stored unadded each have a workgroup of their own.
void main() {
    uint part = gl_WorkGroupID.x % stored_parts(), start = slice_start(part);
    find_tile(gl_WorkGroupID.x / stored_parts());
    start_at(gl_LocalInvocationIndex, start);
    if (start < k) fetch(start);
    share_tables(GROUP_THREADS);
    EACH_MMA dots[i][j] = Sums(int)(0), totals[i][j] = Sums(float)(0.0);
    [[dont_unroll]] for (uint slice = part; slice < SLICES && is_in_part(slice, part); ++slice) {
        EACH_MMA slice_sums[i][j] = Sums(float)(0.0);
        uint end = slice_start(slice + 1u);
        [[dont_unroll]] for (uint step = slice_start(slice); step < end; step += STEP_ELEMS) {
            barrier();  // The last step has been read.
            stage(step);
            advance_all(step);
            if (step + STEP_ELEMS < k) fetch(step + STEP_ELEMS);
            barrier();
            multiply();
        }
        if (!WHOLE_ROW) EACH_MMA totals[i][j] += slice_sums[i][j];
    }
    [[dont_unroll]] for (uint j = 0u; j < TOKEN_MMAS; ++j)
        store_tokens(j, part);
}
