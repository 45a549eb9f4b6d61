#version 450
// matmul by int8 cooperative matrices, of whatever shape and subgroup size the device has.
//
// A workgroup has one subgroup per slice. With few tokens (BY_SLICES) each subgroup is a team of
// its own and takes one slice, and the slices meet at the end. With many, all are one team, which
// shares a larger tile and walks the slices in order.
//
// Vulkan does not say which thread holds which element of a matrix. So a team unpacks each step of
// K into shared memory and loads its matrices from there, and factors are loaded as matrices too,
// with a stride of 0.
//
// Every product and sum of floats here is a step of the spec. None may be fused or reordered.
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_basic : require
#extension GL_EXT_shader_explicit_arithmetic_types_int8 : require
#include "types.glsl"
#include "product.glsl"

CONSTANT(2) uint GROUP_THREADS = THREADS;
CONSTANT(3) uint MMA_ROWS = 16u;
CONSTANT(4) uint MMA_TOKENS = 16u;
CONSTANT(5) uint MMA_ELEMS = 32u;
CONSTANT(6) bool BY_SLICES = false;
// A team's tile, and a subgroup's share of it.
CONSTANT(7) uint ROWS = 16u;
CONSTANT(8) uint TOKENS = 16u;
CONSTANT(9) uint OWN_ROWS = 16u;
CONSTANT(10) uint OWN_TOKENS = 16u;
// A step is what shared memory holds. DEPTH steps are on their way, and they are whole terms.
CONSTANT(11) uint STEP_CHUNKS = 1u;
CONSTANT(12) uint DEPTH = 1u;

layout(local_size_x_id = 2) in;

#define Sums(type) coopmat<type, gl_ScopeSubgroup, MMA_ROWS, MMA_TOKENS, gl_MatrixUseAccumulator>
#define Weights coopmat<int8_t, gl_ScopeSubgroup, MMA_ROWS, MMA_ELEMS, gl_MatrixUseA>
#define Tokens coopmat<int8_t, gl_ScopeSubgroup, MMA_ELEMS, MMA_TOKENS, gl_MatrixUseB>
#define EACH_TILE \
    UNROLL for (uint i = 0u; i < ROW_TILES; ++i) UNROLL for (uint j = 0u; j < TOKEN_TILES; ++j)
const int ROW_MAJOR = gl_CooperativeMatrixLayoutRowMajor;
const int COLUMN_MAJOR = gl_CooperativeMatrixLayoutColumnMajor;

const uint TEAMS = BY_SLICES ? SLICES : 1u, TEAM_THREADS = GROUP_THREADS / TEAMS;
const uint ROW_TILES = OWN_ROWS / MMA_ROWS, TOKEN_TILES = OWN_TOKENS / MMA_TOKENS;
const uint STEP_ELEMS = STEP_CHUNKS * CHUNK_ELEMS, LINES = ROWS + TOKENS;

// A team's stage has a line of cells for each row, then for each token. A matrix must start at a
// cell, so one that is only 8 columns wide gets a cell to itself. The odd pitch avoids bank
// conflicts. At the end, the same memory takes one token tile of every subgroup's sums.
const uint CELL_ELEMS = MMA_ELEMS < 16u ? 8u : 16u, PITCH = STEP_ELEMS / CELL_ELEMS + 1u;
const uint SUM_CELLS = OWN_ROWS * MMA_TOKENS / 4u;
shared uvec4 cells[LARGER(TEAMS * LINES * PITCH, SLICES * SUM_CELLS)];
// [team][chunk][line]: dw or dx. Then, if there are minimums, the same of mw or the sum.
const uint SECOND_FACTORS = TEAMS * STEP_CHUNKS * LINES;
shared float factors[WHOLE_ROW ? 1u : HAS_MINIMUM ? 2u * SECOND_FACTORS : SECOND_FACTORS];

uint team, member, first_row, first_token;

void team_barrier() {
    if (BY_SLICES) {
        controlBarrier(gl_ScopeSubgroup, gl_ScopeSubgroup, gl_StorageSemanticsShared, gl_SemanticsAcquireRelease);
    } else {
        barrier();
    }
}

// A step's work for a team, of which each member takes turns: a chunk of a row, 16 codes of a
// token, and the factors of a chunk of a token. Spare members repeat the last item's loads.
const uint ROW_ITEMS = ROWS * STEP_CHUNKS, ROW_TURNS = CEIL_DIV(ROW_ITEMS, TEAM_THREADS);
const uint X_QUADS = STEP_ELEMS / 16u, X_ITEMS = TOKENS * X_QUADS, X_TURNS = CEIL_DIV(X_ITEMS, TEAM_THREADS);
const uint DX_ITEMS = TOKENS * STEP_CHUNKS, DX_TURNS = CEIL_DIV(DX_ITEMS, TEAM_THREADS);

uint item_of(uint turn, uint items) {
    uint item = turn * TEAM_THREADS + member;
    return items % TEAM_THREADS == 0u ? item : min(item, items - 1u);
}

bool has_item(uint turn, uint items) { return items % TEAM_THREADS == 0u || turn * TEAM_THREADS + member < items; }

// In the order of the prepared weight.
uint item_row(uint item) { return item / (TILE_ROWS * STEP_CHUNKS) * TILE_ROWS + item % TILE_ROWS; }
uint item_chunk(uint item) { return item / TILE_ROWS % STEP_CHUNKS; }

// The steps that are on their way, in registers.
Codes next_codes[DEPTH][ROW_TURNS];
StoredFactors next_factors[DEPTH][ROW_TURNS];
uvec4 next_x[DEPTH][X_TURNS];
uvec2 next_dx[DEPTH][DX_TURNS];

// Rows past N and tokens past M repeat the last one.
void fetch(uint d, uint column) {
    UNROLL for (uint turn = 0u; turn < ROW_TURNS; ++turn) {
        uint item = item_of(turn, ROW_ITEMS), row = min(first_row + item_row(item), n - 1u);
        uint chunk_column = column + item_chunk(item) * CHUNK_ELEMS;
        next_codes[d][turn] = load_codes(row, chunk_column);
        if (!WHOLE_ROW) next_factors[d][turn] = load_factors(row, chunk_column);
    }
    UNROLL for (uint turn = 0u; turn < X_TURNS; ++turn) {
        uint item = item_of(turn, X_ITEMS);
        next_x[d][turn] = load_x(min(first_token + item / X_QUADS, m - 1u), column + item % X_QUADS * 16u);
    }
    UNROLL for (uint turn = 0u; turn < DX_TURNS; ++turn) {
        uint item = item_of(turn, DX_ITEMS), token = min(first_token + item / STEP_CHUNKS, m - 1u);
        if (!WHOLE_ROW) next_dx[d][turn] = load_x_factors(token, column + item % STEP_CHUNKS * CHUNK_ELEMS);
    }
}

uint cell_of(uint line, uint column) { return (team * LINES + line) * PITCH + column / CELL_ELEMS; }
uint factor_of(uint line, uint chunk) { return (team * STEP_CHUNKS + chunk) * LINES + line; }

void stage_codes(uint line, uint column, uvec4 codes) {
    cells[cell_of(line, column)] = codes;
    if (CELL_ELEMS == 8u) cells[cell_of(line, column) + 1u] = codes.zwxy;
}

// A term past K gets factors of zero, so that it adds +0 and not a NaN.
void stage_factors(uint line, uint chunk, uint step, vec2 pair) {
    if (!X_WHOLE && (step + chunk * CHUNK_ELEMS) / TERM_ELEMS * TERM_ELEMS >= k) pair = vec2(0.0);
    factors[factor_of(line, chunk)] = pair.x;
    if (HAS_MINIMUM) factors[SECOND_FACTORS + factor_of(line, chunk)] = pair.y;
}

// Whether a chunk of step `d` is the last of its term.
bool ends_term(uint d, uint chunk) { return !WHOLE_ROW && (d * STEP_CHUNKS + chunk + 1u) % TERM_CHUNKS == 0u; }

void stage(uint d, uint step) {
    bool needs_factors = ends_term(d, STEP_CHUNKS - 1u);
    UNROLL for (uint turn = 0u; turn < ROW_TURNS; ++turn) {
        uint item = item_of(turn, ROW_ITEMS), row = item_row(item), chunk = item_chunk(item);
        if (has_item(turn, ROW_ITEMS)) {
            Codes codes = unpack(next_codes[d][turn], next_factors[d][turn].zero_point);
            stage_codes(row, chunk * CHUNK_ELEMS, codes.low);
            stage_codes(row, chunk * CHUNK_ELEMS + 16u, codes.high);
            if (needs_factors) stage_factors(row, chunk, step, weight_factors(next_factors[d][turn]));
        }
    }
    UNROLL for (uint turn = 0u; turn < X_TURNS; ++turn) {
        uint item = item_of(turn, X_ITEMS);
        if (has_item(turn, X_ITEMS)) stage_codes(ROWS + item / X_QUADS, item % X_QUADS * 16u, next_x[d][turn]);
    }
    UNROLL for (uint turn = 0u; turn < DX_TURNS; ++turn) {
        uint item = item_of(turn, DX_ITEMS);
        if (needs_factors && has_item(turn, DX_ITEMS)) {
            stage_factors(ROWS + item / STEP_CHUNKS, item % STEP_CHUNKS, step, x_factors(next_dx[d][turn]));
        }
    }
}

Sums(int) dots[ROW_TILES][TOKEN_TILES];
Sums(float) slice_sums[ROW_TILES][TOKEN_TILES], totals[ROW_TILES][TOKEN_TILES];

// Where a subgroup's share starts in the team's tile.
uint own_row(uint subgroup) { return BY_SLICES ? 0u : subgroup % (ROWS / OWN_ROWS) * OWN_ROWS; }
uint own_token(uint subgroup) { return BY_SLICES ? 0u : subgroup / (ROWS / OWN_ROWS) * OWN_TOKENS; }
uint row_line(uint i) { return own_row(gl_SubgroupID) + i * MMA_ROWS; }
uint token_line(uint j) { return ROWS + own_token(gl_SubgroupID) + j * MMA_TOKENS; }

void add_products(uint column) {
    Weights w[ROW_TILES];
    Tokens x[TOKEN_TILES];
    UNROLL for (uint i = 0u; i < ROW_TILES; ++i) coopMatLoad(w[i], cells, cell_of(row_line(i), column), PITCH, ROW_MAJOR);
    UNROLL for (uint j = 0u; j < TOKEN_TILES; ++j) coopMatLoad(x[j], cells, cell_of(token_line(j), column), PITCH, COLUMN_MAJOR);
    EACH_TILE dots[i][j] = coopMatMulAdd(w[i], x[j], dots[i][j]);
}

void add_dots(uint chunk) {
    uint first = chunk * CHUNK_ELEMS;
    // Matrices this narrow are emulated on a CPU, where each product takes long to compile.
    if (MMA_ELEMS < 16u) {
        [[dont_unroll]] for (uint done = 0u; done < CHUNK_ELEMS; done += MMA_ELEMS) add_products(first + done);
    } else {
        UNROLL for (uint done = 0u; done < CHUNK_ELEMS; done += MMA_ELEMS) add_products(first + done);
    }
}

void add_terms(uint chunk) {
    Sums(float) dw[ROW_TILES], mw[ROW_TILES], dx[TOKEN_TILES], x_sum[TOKEN_TILES];
    UNROLL for (uint i = 0u; i < ROW_TILES; ++i) {
        uint at = factor_of(row_line(i), chunk);
        coopMatLoad(dw[i], factors, at, 0u, COLUMN_MAJOR);
        if (HAS_MINIMUM) coopMatLoad(mw[i], factors, SECOND_FACTORS + at, 0u, COLUMN_MAJOR);
    }
    UNROLL for (uint j = 0u; j < TOKEN_TILES; ++j) {
        uint at = factor_of(token_line(j), chunk);
        coopMatLoad(dx[j], factors, at, 0u, ROW_MAJOR);
        if (HAS_MINIMUM) coopMatLoad(x_sum[j], factors, SECOND_FACTORS + at, 0u, ROW_MAJOR);
    }
    EACH_TILE {
        // Element by element, since NoContraction is surer on scalars than on whole matrices.
        Sums(float) dot = Sums(float)(dots[i][j]);
        UNROLL for (int e = 0; e < dot.length(); ++e) {
            slice_sums[i][j][e] += term_value(dot[e], vec2(dw[i][e], mw[i][e]), vec2(dx[j][e], x_sum[j][e]));
        }
        dots[i][j] = Sums(int)(0);
    }
}

// `end` is where the team's work ends, which may lie past this slice.
void add_slice(uint slice, uint end) {
    uint stop = slice_start(slice + 1u);
    for (uint steps = slice_start(slice); steps < stop; steps += DEPTH * STEP_ELEMS) {
        UNROLL for (uint d = 0u; d < DEPTH; ++d) {
            uint step = steps + d * STEP_ELEMS;
            team_barrier();  // The last step has been read.
            stage(d, step);
            if (steps + DEPTH * STEP_ELEMS < end) fetch(d, step + DEPTH * STEP_ELEMS);
            team_barrier();
            UNROLL for (uint chunk = 0u; chunk < STEP_CHUNKS; ++chunk) {
                add_dots(chunk);
                if (ends_term(d, chunk)) add_terms(chunk);
            }
        }
    }
}

// lavapipe treats a subgroup's barrier as the workgroup's, so every team must pass equally many.
void pass_spare_barriers(uint elems) {
    const uint TURN_ELEMS = DEPTH * STEP_ELEMS;
    uint most_turns = CEIL_DIV(k, SLICES * UNIT_ELEMS) * (UNIT_ELEMS / TURN_ELEMS);
    for (uint i = 2u * DEPTH * CEIL_DIV(elems, TURN_ELEMS); i < 2u * DEPTH * most_turns; ++i) team_barrier();
}

// One token tile of every subgroup, by way of shared memory.
void store_token_tile(uint tile) {
    barrier();
    EACH_TILE if (j == tile) {
        uint at = gl_SubgroupID * SUM_CELLS + i * MMA_ROWS / 4u;
        if (WHOLE_ROW) coopMatStore(dots[i][j], cells, at, OWN_ROWS / 4u, COLUMN_MAJOR);
        else if (BY_SLICES) coopMatStore(slice_sums[i][j], cells, at, OWN_ROWS / 4u, COLUMN_MAJOR);
        else coopMatStore(totals[i][j], cells, at, OWN_ROWS / 4u, COLUMN_MAJOR);
    }
    barrier();
    [[dont_unroll]] for (uint at = gl_LocalInvocationIndex; at < SLICES / TEAMS * SUM_CELLS; at += GROUP_THREADS) {
        uvec4 total = cells[at];
        UNROLL for (uint s = 1u; s < TEAMS; ++s) total = add_sums(total, cells[s * SUM_CELLS + at]);
        uint subgroup = at / SUM_CELLS, element = at % SUM_CELLS * 4u;
        store_results(first_token + own_token(subgroup) + tile * MMA_TOKENS + element / OWN_ROWS,
                      first_row + own_row(subgroup) + element % OWN_ROWS, total);
    }
}

void main() {
    team = BY_SLICES ? gl_SubgroupID : 0u;
    member = (BY_SLICES ? 0u : gl_SubgroupID * (GROUP_THREADS / SLICES)) + gl_SubgroupInvocationID;
    // Workgroups that share weights are neighbours, so that those are read from memory once.
    uint token_groups = CEIL_DIV(m, TOKENS);
    first_row = gl_WorkGroupID.x / token_groups * ROWS;
    first_token = gl_WorkGroupID.x % token_groups * TOKENS;

    uint start = slice_start(team), end = BY_SLICES ? slice_start(team + 1u) : k;
    UNROLL for (uint d = 0u; d < DEPTH; ++d) {
        if (start < end) fetch(d, start + d * STEP_ELEMS);
    }
    share_table(GROUP_THREADS);
    EACH_TILE dots[i][j] = Sums(int)(0), totals[i][j] = Sums(float)(0.0);
    [[dont_unroll]] for (uint slice = 0u; slice < SLICES / TEAMS; ++slice) {
        EACH_TILE slice_sums[i][j] = Sums(float)(0.0);
        add_slice(team + slice, end);
        if (!BY_SLICES && !WHOLE_ROW) EACH_TILE totals[i][j] += slice_sums[i][j];
    }
    if (BY_SLICES) pass_spare_barriers(end - start);
    [[dont_unroll]] for (uint j = 0u; j < TOKEN_TILES; ++j) store_token_tile(j);
}
