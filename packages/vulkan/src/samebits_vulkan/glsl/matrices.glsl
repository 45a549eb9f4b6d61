// What the matmul shaders on int8 cooperative matrices share. They take whatever shape and subgroup
// size the device has.
//
// Vulkan does not say which thread holds which element of a matrix. So each step of K is unpacked
// into shared memory, a line per row or token, and matrices are loaded from there. Factors are
// loaded as matrices too, with a stride of 0.
//
// The including shader defines CELL_COUNT and FACTOR_LINES, the sizes of that memory, and
// TEAM_THREADS, how many threads fill a part of it together.
#include "product.glsl"

CONSTANT(2) uint GROUP_THREADS = THREADS;
CONSTANT(3) uint MMA_ROWS = 16u;
CONSTANT(4) uint MMA_TOKENS = 16u;
CONSTANT(5) uint MMA_ELEMS = 32u;
// A workgroup's tile.
CONSTANT(6) uint ROWS = 16u;
CONSTANT(7) uint TOKENS = 16u;
CONSTANT(8) uint STEP_TERMS = 1u;

layout(local_size_x_id = 2) in;

#define Sums(type) coopmat<type, gl_ScopeSubgroup, MMA_ROWS, MMA_TOKENS, gl_MatrixUseAccumulator>
#define Weights coopmat<int8_t, gl_ScopeSubgroup, MMA_ROWS, MMA_ELEMS, gl_MatrixUseA>
#define Tokens coopmat<int8_t, gl_ScopeSubgroup, MMA_ELEMS, MMA_TOKENS, gl_MatrixUseB>
const int ROW_MAJOR = gl_CooperativeMatrixLayoutRowMajor;
const int COLUMN_MAJOR = gl_CooperativeMatrixLayoutColumnMajor;

const uint STEP_ELEMS = STEP_TERMS * TERM_ELEMS, STEP_CHUNKS = STEP_TERMS * TERM_CHUNKS;
const uint STEP_QUADS = STEP_ELEMS / 16u;

// A term of half a chunk is narrower than most matrices. So x is staged with 16 zeros between the
// halves of each chunk. From the chunk's start that reads as (low, 0), and 16 columns later as
// (0, high), and each is multiplied by the whole chunk of weights.
const uint X_GAP = PARTS > 1u ? CHUNK_ELEMS / 2u : 0u;

// Where the 16 codes of x from `column` on are staged.
uint x_column(uint column) { return column + (column / CHUNK_ELEMS + column / 16u % 2u) * X_GAP; }

// A matrix must start at a cell, so one that is only 8 columns wide gets a cell to itself. The odd
// pitch avoids bank conflicts. At the end, the cells take the sums.
const uint CELL_ELEMS = MMA_ELEMS < 16u ? 8u : 16u;
const uint PITCH = (STEP_ELEMS + STEP_CHUNKS * X_GAP) / CELL_ELEMS + 1u;
shared uvec4 cells[CELL_COUNT];
// [term][part][line]: dw, or dx in the first part. Then, with minimums, the same of mw or the sum.
const uint SECOND_FACTORS = STEP_TERMS * PARTS * FACTOR_LINES;
shared float factors[WHOLE_ROW ? 1u : HAS_MINIMUM ? 2u * SECOND_FACTORS : SECOND_FACTORS];

uint first_row, first_token;

// Workgroups that share weights are neighbours, so that those are read from memory once.
void find_tile(uint number) {
    uint token_groups = CEIL_DIV(m, TOKENS);
    first_row = number / token_groups * ROWS;
    first_token = number % token_groups * TOKENS;
}

uint cell_of(uint line, uint column) { return line * PITCH + column / CELL_ELEMS; }

void stage_quad(uint cell, uvec4 codes) {
    cells[cell] = codes;
    if (CELL_ELEMS == 8u) cells[cell + 1u] = codes.zwxy;
}

uint factor_at(uint term, uint part, uint line) {
    return (term * PARTS + part) * FACTOR_LINES + line;
}

// A term past K gets factors of zero, so that it adds +0 and not a NaN.
void stage_factors(uint line, uint step, uint term, uint part, vec2 pair) {
    if (WHOLE_ROW) return;
    if (!X_WHOLE && step + term * TERM_ELEMS >= k) pair = vec2(0.0);
    factors[factor_at(term, part, line)] = pair.x;
    if (HAS_MINIMUM) factors[SECOND_FACTORS + factor_at(term, part, line)] = pair.y;
}

Weights load_weights(uint line, uint column) {
    Weights w;
    coopMatLoad(w, cells, cell_of(line, column), PITCH, ROW_MAJOR);
    return w;
}

// What the weights from `column` on are multiplied by, for one part of their term.
Tokens load_tokens(uint line, uint column, uint part) {
    Tokens x;
    coopMatLoad(x, cells, cell_of(line, column + (column / CHUNK_ELEMS + part) * X_GAP), PITCH,
                COLUMN_MAJOR);
    return x;
}

// Each `term` of a step and each `part` of it, in the order of their sum.
#define EACH_PART                                          \
    UNROLL for (uint term = 0u; term < STEP_TERMS; ++term) \
        UNROLL for (uint part = 0u; part < PARTS; ++part)

// Does `statement` for the first `column` of each product in a term. Matrices of only 8 columns are
// emulated on a CPU, where each takes long to compile.
#define EACH_PRODUCT(term, statement)    \
    if (MMA_ELEMS < 16u) [[dont_unroll]] \
        FOR_PRODUCTS(term, statement)    \
    else                                 \
        UNROLL FOR_PRODUCTS(term, statement)
#define FOR_PRODUCTS(term, statement)                            \
    for (uint done = 0u; done < TERM_ELEMS; done += MMA_ELEMS) { \
        uint column = term * TERM_ELEMS + done;                  \
        statement;                                               \
    }

// For the rows and tokens whose factors start at these lines. Every product and sum of floats here
// is a step of the spec. They go element by element, where NoContraction surely holds.
void add_terms(inout Sums(float) sums, Sums(int) dots, uint term, uint part, uint row_line,
               uint token_line) {
    uint rows = factor_at(term, part, row_line), tokens = factor_at(term, 0u, token_line);
    Sums(float) dot = Sums(float)(dots), dw, mw, dx, x_sum;
    coopMatLoad(dw, factors, rows, 0u, COLUMN_MAJOR);
    coopMatLoad(dx, factors, tokens, 0u, ROW_MAJOR);
    if (HAS_MINIMUM) {
        coopMatLoad(mw, factors, SECOND_FACTORS + rows, 0u, COLUMN_MAJOR);
        coopMatLoad(x_sum, factors, SECOND_FACTORS + tokens, 0u, ROW_MAJOR);
    }
    UNROLL for (int e = 0; e < dot.length(); ++e) {
        sums[e] += term_value(dot[e], vec2(dw[e], mw[e]), vec2(dx[e], x_sum[e]));
    }
}

// A step's loads are items that threads share out by turns: a chunk of a row, in the order of the
// prepared weight; 16 codes of a token; and a token's factors in a term. These give the row or the
// token, and the column. An item is its turn's first plus the thread's number, and so is its place.
uvec2 chunk_place(uint item) {
    return uvec2(item / (TILE_ROWS * STEP_CHUNKS) * TILE_ROWS + item % TILE_ROWS,
                 item / TILE_ROWS % STEP_CHUNKS * CHUNK_ELEMS);
}
uvec2 quad_place(uint item) { return uvec2(item / STEP_QUADS, item % STEP_QUADS * 16u); }
uvec2 term_place(uint item) { return uvec2(item / STEP_TERMS, item % STEP_TERMS * TERM_ELEMS); }

const uint X_ITEMS = TOKENS * STEP_QUADS, X_TURNS = CEIL_DIV(X_ITEMS, TEAM_THREADS);
const uint DX_ITEMS = TOKENS * STEP_TERMS, DX_TURNS = CEIL_DIV(DX_ITEMS, TEAM_THREADS);

// This thread's number in its team, and its cursors at the step that was last asked for.
uint member, x_cursor, dx_cursor;
Cursor cursor;
uvec4 next_x[X_TURNS];
uvec2 next_dx[DX_TURNS];

void start_at(uint number, uint step) {
    member = number % TEAM_THREADS;  // The remainder tells the compiler how large it is.
    uvec2 chunk = chunk_place(member), quad = quad_place(member), term = term_place(member);
    cursor = cursor_at(first_row + chunk.x, step + chunk.y);
    x_cursor = x_offset(first_token + quad.x, step + quad.y);
    dx_cursor = x_block(first_token + term.x, step + term.y);
}

void advance_all(uint step) {
    advance(cursor, step, STEP_ELEMS);
    x_cursor += STEP_QUADS, dx_cursor += STEP_TERMS;
}

void fetch_x(uint step) {
    UNROLL for (uint turn = 0u; turn < X_TURNS; ++turn) {
        uvec2 first = quad_place(turn * TEAM_THREADS), own = first + quad_place(member);
        next_x[turn] =
            load_x(x_cursor + x_offset(first.x, first.y), first_token + own.x, step + own.y);
    }
    UNROLL for (uint turn = 0u; turn < DX_TURNS; ++turn) {
        uvec2 first = term_place(turn * TEAM_THREADS);
        next_dx[turn] = load_x_factors(dx_cursor + x_block(first.x, first.y));
    }
}

bool has_item(uint turn, uint items) {
    return items % TEAM_THREADS == 0u || turn * TEAM_THREADS + member < items;
}

// `lines` are where the codes and the factors start.
void stage_x(uvec2 lines, uint step) {
    UNROLL for (uint turn = 0u; turn < X_TURNS; ++turn) {
        uvec2 first = quad_place(turn * TEAM_THREADS), own = quad_place(member);
        uint cell = cell_of(lines.x + own.x, x_column(own.y)) + cell_of(first.x, x_column(first.y));
        if (has_item(turn, X_ITEMS)) {
            stage_quad(cell, next_x[turn]);
            if (PARTS > 1u && (first.y + own.y) % CHUNK_ELEMS == 0u)
                stage_quad(cell + 16u / CELL_ELEMS, uvec4(0u));
        }
    }
    UNROLL for (uint turn = 0u; turn < DX_TURNS; ++turn) {
        uvec2 place = term_place(turn * TEAM_THREADS) + term_place(member);
        if (has_item(turn, DX_ITEMS))
            stage_factors(lines.y + place.x, step, place.y / TERM_ELEMS, 0u,
                          x_factors(next_dx[turn]));
    }
}

// The factors of the second half are only used where it is a term of its own.
struct StoredChunk {
    Codes codes;
    StoredFactors factors, second_factors;
};

// For the tile that starts `rows` after the workgroup's first row.
StoredChunk fetch_chunk(uint rows, uint turn) {
    uvec2 first = chunk_place(turn * TEAM_THREADS);
    Cursor at = moved(cursor, rows + first.x, first.y);
    StoredChunk chunk;
    chunk.codes = load_codes(at), chunk.factors = load_factors(at);
    if (PARTS > 1u) chunk.second_factors = load_factors(moved(at, 0u, CHUNK_ELEMS / 2u));
    return chunk;
}

// A term's first chunk brings its factors.
void stage_chunk(uvec2 lines, uint step, uint turn, StoredChunk stored) {
    uvec2 first = chunk_place(turn * TEAM_THREADS), own = chunk_place(member), place = first + own;
    Codes codes = unpack(stored.codes, zero_point_of(stored.factors, own.x));
    uint cell = cell_of(lines.x + own.x, own.y) + cell_of(first.x, first.y);
    stage_quad(cell, codes.low);
    stage_quad(cell + 16u / CELL_ELEMS, codes.high);
    if (TERM_CHUNKS == 1u || first.y % TERM_ELEMS == 0u && own.y % TERM_ELEMS == 0u) {
        uint line = lines.y + place.x, term = place.y / TERM_ELEMS;
        stage_factors(line, step, term, 0u, weight_factors(stored.factors, own.x));
        if (PARTS > 1u)
            stage_factors(line, step, term, 1u, weight_factors(stored.second_factors, own.x));
    }
}
