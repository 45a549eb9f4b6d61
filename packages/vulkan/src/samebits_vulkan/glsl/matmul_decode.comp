#version 450
// matmul by cooperative matrices, for few tokens (matrices.glsl).
//
// Each subgroup takes one slice of K, and synchronizes with no other until the slices meet at the
// end. In a step it first turns x into matrices. Then its tiles of rows pass through the same
// cells one by one.
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_basic : require
#extension GL_EXT_shader_explicit_arithmetic_types_int8 : require
#include "types.glsl"

#define TEAM_THREADS (GROUP_THREADS / SLICES)
#define STAGE_LINES LARGER(TILE_ROWS, TOKENS)
#define CELL_COUNT (SLICES * LARGER(STAGE_LINES * PITCH, TILE_ROWS * TOKENS / 4u))
#define FACTOR_LINES (SLICES * (TILE_ROWS + TOKENS))
#include "matrices.glsl"

const uint TILES = ROWS / TILE_ROWS, TILE_MMAS = TILE_ROWS / MMA_ROWS,
           STEP_MMAS = STEP_ELEMS / MMA_ELEMS;
const uint ROW_ITEMS = TILE_ROWS * STEP_CHUNKS, ROW_TURNS = CEIL_DIV(ROW_ITEMS, TEAM_THREADS);
const uint SUM_CELLS = TILE_ROWS * TOKENS / 4u;

StoredChunk next_chunks[TILES][ROW_TURNS];
Tokens x[PARTS][STEP_MMAS];
Sums(float) sums[TILES][TILE_MMAS];
Sums(int) whole_sums[TILES][TILE_MMAS];

uint own_line() { return gl_SubgroupID * STAGE_LINES; }
uint row_factors() { return gl_SubgroupID * (TILE_ROWS + TOKENS); }
uint token_factors() { return row_factors() + TILE_ROWS; }

void own_barrier() {
    controlBarrier(gl_ScopeSubgroup, gl_ScopeSubgroup, gl_StorageSemanticsShared,
                   gl_SemanticsAcquireRelease);
}

// All of a step at once. If each tile asked for its own as it went, waiting for one tile's loads
// would also wait for the later ones of the tile before it.
void fetch(uint step) {
    fetch_x(step);
    UNROLL for (uint tile = 0u; tile < TILES; ++tile) {
        UNROLL for (uint turn = 0u; turn < ROW_TURNS; ++turn)
            next_chunks[tile][turn] = fetch_chunk(tile * TILE_ROWS, turn);
    }
}

void multiply_tile(uint tile) {
    UNROLL for (uint i = 0u; i < TILE_MMAS; ++i) {
        EACH_PART {
            Sums(int) dots = WHOLE_ROW ? whole_sums[tile][i] : Sums(int)(0);
            EACH_PRODUCT(term, dots = coopMatMulAdd(load_weights(own_line() + i * MMA_ROWS, column),
                                                    x[part][column / MMA_ELEMS], dots));
            if (WHOLE_ROW)
                whole_sums[tile][i] = dots;
            else
                add_terms(sums[tile][i], dots, term, part, row_factors() + i * MMA_ROWS,
                          token_factors());
        }
    }
}

const uint STEP_BARRIERS = 2u + 2u * TILES;

void add_step(uint step, bool more) {
    own_barrier();
    stage_x(uvec2(own_line(), token_factors()), step);
    advance_all(step);
    StoredChunk chunks[TILES][ROW_TURNS];
    UNROLL for (uint i = 0u; i < TILES * ROW_TURNS; ++i)
        chunks[i / ROW_TURNS][i % ROW_TURNS] = next_chunks[i / ROW_TURNS][i % ROW_TURNS];
    if (more) fetch(step + STEP_ELEMS);
    own_barrier();
    UNROLL for (uint part = 0u; part < PARTS; ++part) {
        UNROLL for (uint i = 0u; i < STEP_MMAS; ++i)
            x[part][i] = load_tokens(own_line(), i * MMA_ELEMS, part);
    }
    UNROLL for (uint tile = 0u; tile < TILES; ++tile) {
        own_barrier();
        UNROLL for (uint turn = 0u; turn < ROW_TURNS; ++turn) {
            if (has_item(turn, ROW_ITEMS)) {
                stage_chunk(uvec2(own_line(), row_factors()), step, turn, chunks[tile][turn]);
            }
        }
        own_barrier();
        multiply_tile(tile);
    }
}

// As many tiles as the cells hold at a time meet there, and their slices are added in order.
const uint MEETING_TILES = CELL_COUNT / (SLICES * SUM_CELLS);

void store_tiles(uint first) {
    barrier();
    UNROLL for (uint tile = 0u; tile < TILES; ++tile) {
        UNROLL for (uint i = 0u; i < TILE_MMAS; ++i) {
            uint at = ((tile - first) * SLICES + gl_SubgroupID) * SUM_CELLS + i * MMA_ROWS / 4u;
            if (tile - first >= MEETING_TILES) continue;
            if (WHOLE_ROW)
                coopMatStore(whole_sums[tile][i], cells, at, TILE_ROWS / 4u, COLUMN_MAJOR);
            else
                coopMatStore(sums[tile][i], cells, at, TILE_ROWS / 4u, COLUMN_MAJOR);
        }
    }
    barrier();
    uint count = min(MEETING_TILES, TILES - first) * SUM_CELLS;
    [[dont_unroll]] for (uint own = gl_LocalInvocationIndex; own < count; own += GROUP_THREADS) {
        uint tile = own / SUM_CELLS, at = tile * SLICES * SUM_CELLS + own % SUM_CELLS,
             element = own % SUM_CELLS * 4u;
        [[dont_unroll]] for (uint part = 0u; part < stored_parts(); ++part) {
            uvec4 total = uvec4(0u);
            UNROLL for (uint s = 0u; s < SLICES; ++s) {
                if (is_in_part(s, part)) total = add_sums(total, cells[at + s * SUM_CELLS]);
            }
            store_results(first_token + element / TILE_ROWS, part,
                          first_row + (first + tile) * TILE_ROWS + element % TILE_ROWS, total);
        }
    }
}

void main() {
    find_tile(gl_WorkGroupID.x);
    uint start = slice_start(gl_SubgroupID), end = slice_start(gl_SubgroupID + 1u);
    start_at(gl_SubgroupInvocationID, start);
    if (start < end) fetch(start);
    share_tables(GROUP_THREADS);
    UNROLL for (uint i = 0u; i < TILES * TILE_MMAS; ++i) {
        sums[i / TILE_MMAS][i % TILE_MMAS] = Sums(float)(0.0);
        whole_sums[i / TILE_MMAS][i % TILE_MMAS] = Sums(int)(0);
    }
    [[dont_unroll]] for (uint step = start; step < end; step += STEP_ELEMS)
        add_step(step, step + STEP_ELEMS < end);

    // lavapipe treats a subgroup's barrier as the workgroup's, so all must pass equally many.
    uint most_steps = CEIL_DIV(units, SLICES) * (UNIT_ELEMS / STEP_ELEMS);
    uint spare = (most_steps - CEIL_DIV(end - start, STEP_ELEMS)) * STEP_BARRIERS;
    [[dont_unroll]] for (uint i = 0u; i < spare; ++i)
        own_barrier();
    [[dont_unroll]] for (uint first = 0u; first < TILES; first += MEETING_TILES)
        store_tiles(first);
}
