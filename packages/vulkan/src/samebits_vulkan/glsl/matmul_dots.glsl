// matmul by dot products of four bytes. The including shader defines `dot4`.
//
// A thread takes one slice of one weight row, for TOKENS tokens. Neighbouring threads take
// neighbouring rows, so weights load coalesced and x is a broadcast. The slices meet in shared
// memory, where they are added in order. No subgroup operation is used.
//
// Every product and sum of floats here is a step of the spec. None may be fused or reordered.
#include "product.glsl"
#include "dot16.glsl"

CONSTANT(2) uint GROUP_THREADS = THREADS;
CONSTANT(3) uint TOKENS = 1u;
// The weights of this many terms are asked for while the last ones are used.
CONSTANT(4) uint STEP_TERMS = 1u;
// Whether blocks cross rows (matmul.overlap).
CONSTANT(5) bool CROSSING = false;
// If x comes as floats, the chunks of it that shared memory has room for.
CONSTANT(6) uint X_CHUNKS = 1u;

layout(local_size_x_id = 2) in;

const uint ROWS = GROUP_THREADS / SLICES, STEP_CHUNKS = STEP_TERMS * TERM_CHUNKS;
const uint STEP_ELEMS = STEP_TERMS * TERM_ELEMS;

shared uint sums[SLICES][TOKENS][ROWS];

uint first_token;
// Of the step whose weights were last asked for.
Cursor cursor;

#include "activations.glsl"

const bool SHARES_X = X_DTYPE != ABSENT;

// Of a token in shared memory.
uint shared_elems() { return CEIL_DIV(k, STEP_ELEMS) * STEP_ELEMS; }

void add_dots(inout int dots[TOKENS], uvec4 w, uint step, uint offset) {
    UNROLL for (uint t = 0u; t < TOKENS; ++t) {
        uint at = x_offset(first_token, step) + x_offset(t, offset);
        uvec4 x = SHARES_X ? shared_codes[(t * shared_elems() + step) / 16u + offset / 16u]
                           : load_x(at, first_token + t, step + offset);
        dots[t] = dot16(w, x, dots[t]);
    }
}

void add_term(inout float totals[TOKENS], int dots[TOKENS], vec2 w, uint step, uint offset) {
    UNROLL for (uint t = 0u; t < TOKENS; ++t) {
        vec2 x =
            SHARES_X
                ? shared_factors[(t * shared_elems() + step) / TERM_ELEMS + offset / TERM_ELEMS]
                : x_factors(load_x_factors(x_block(first_token, step) + x_block(t, offset)));
        totals[t] += term_value(float(dots[t]), w, x);
    }
}

// The mask of 16 columns from `column` on that lie before `end`.
uvec4 before(uint column, uint end) {
    uint valid = valid_items(column, end, 16u);
    return uvec4(valid_mask(0u, valid), valid_mask(1u, valid), valid_mask(2u, valid),
                 valid_mask(3u, valid));
}

// Each overlap of a weight block and a block of x is a term. Such weights are rare, so this walks
// the chunks of one at a time, and masks the codes outside it.
void add_crossing_terms(inout float totals[TOKENS], uint row, uint start, uint end) {
    uint row_start = skipped + row * k;
    while (start < end) {
        uint block = (row_start + start) / SCALE_ELEMS, step = start / TERM_ELEMS * TERM_ELEMS;
        uint stop = min(min((block + 1u) * SCALE_ELEMS - row_start, step + TERM_ELEMS), end);
        int dots[TOKENS];
        UNROLL for (uint t = 0u; t < TOKENS; ++t)
            dots[t] = 0;
        for (uint offset = 0u; offset < stop - step; offset += CHUNK_ELEMS) {
            Codes w = unpack(load_codes(cursor_at(row, step + offset)), 0u);
            w.low &= before(step + offset, stop) & ~before(step + offset, start);
            w.high &= before(step + offset + 16u, stop) & ~before(step + offset + 16u, start);
            add_dots(dots, w.low, step, offset);
            add_dots(dots, w.high, step, offset + 16u);
        }
        float dw = weight_factor(load_item(FACTORS, ITEM_BYTES(SCALE_DTYPE), block), 0u,
                                 load_outer_scale(block));
        add_term(totals, dots, vec2(dw, 0.0), step, 0u);
        start = stop;
    }
}

const uint STEP_PARTS = STEP_TERMS * PARTS;

Codes next_codes[STEP_CHUNKS];
StoredFactors next_factors[STEP_PARTS];

void fetch() {
    UNROLL for (uint c = 0u; c < STEP_CHUNKS; ++c) {
        next_codes[c] = load_codes(moved(cursor, 0u, c * CHUNK_ELEMS));
    }
    UNROLL for (uint i = 0u; i < STEP_PARTS; ++i) {
        next_factors[i] = load_factors(moved(cursor, 0u, i * (TERM_ELEMS / PARTS)));
    }
}

void add_step(inout float totals[TOKENS], inout int dots[TOKENS], uint row, uint step, bool more) {
    Codes codes[STEP_CHUNKS];
    StoredFactors factors[STEP_PARTS];
    UNROLL for (uint c = 0u; c < STEP_CHUNKS; ++c)
        codes[c] = next_codes[c];
    UNROLL for (uint i = 0u; i < STEP_PARTS; ++i)
        factors[i] = next_factors[i];
    advance(cursor, step, STEP_ELEMS);
    if (more) fetch();
    UNROLL for (uint turn = 0u; turn < STEP_CHUNKS * PARTS; ++turn) {
        uint c = turn / PARTS, part = turn % PARTS, offset = c / TERM_CHUNKS * TERM_ELEMS;
        StoredFactors its = factors[c / TERM_CHUNKS * PARTS + part];
        Codes w = unpack(codes[c], zero_point_of(its, row));
        if (part == 0u) add_dots(dots, w.low, step, c * CHUNK_ELEMS);
        if (part == PARTS - 1u) add_dots(dots, w.high, step, c * CHUNK_ELEMS + 16u);
        if (!WHOLE_ROW && (c + 1u) % TERM_CHUNKS == 0u && (X_WHOLE || step + offset < k)) {
            add_term(totals, dots, weight_factors(its, row), step, offset);
            UNROLL for (uint t = 0u; t < TOKENS; ++t)
                dots[t] = 0;
        }
    }
}

void main() {
    // Workgroups that share weights are neighbours, so that those are read from memory once.
    uint token_groups = CEIL_DIV(m, TOKENS), first_row = gl_WorkGroupID.x / token_groups * ROWS;
    first_token = gl_WorkGroupID.x % token_groups * TOKENS;
    uint own = gl_LocalInvocationIndex, slice = own / ROWS,
         row = min(first_row + own % ROWS, n - 1u);
    uint start = slice_start(slice), end = slice_start(slice + 1u);
    cursor = cursor_at(row, start);
    if (!CROSSING && start < end) fetch();
    share_tables(GROUP_THREADS);
    if (SHARES_X) share_x(first_token, TOKENS, shared_elems() / CHUNK_ELEMS, GROUP_THREADS);

    float totals[TOKENS];
    int dots[TOKENS];
    UNROLL for (uint t = 0u; t < TOKENS; ++t)
        totals[t] = 0.0, dots[t] = 0;
    if (CROSSING) add_crossing_terms(totals, row, start, end);
    [[dont_unroll]] for (uint step = start; !CROSSING && step < end; step += STEP_ELEMS) {
        add_step(totals, dots, row, step, step + STEP_ELEMS < end);
    }

    UNROLL for (uint t = 0u; t < TOKENS; ++t) {
        sums[slice][t][own % ROWS] = WHOLE_ROW ? uint(dots[t]) : floatBitsToUint(totals[t]);
    }
    barrier();
    if (own >= TOKENS * ROWS / 4u) return;
    [[dont_unroll]] for (uint part = 0u; part < stored_parts(); ++part) {
        uint t = 4u * own / ROWS, r = 4u * own % ROWS;
        uvec4 total = uvec4(0u);
        UNROLL for (uint s = 0u; s < SLICES; ++s) {
            if (!is_in_part(s, part)) continue;
            total = add_sums(total, uvec4(sums[s][t][r], sums[s][t][r + 1u], sums[s][t][r + 2u],
                                          sums[s][t][r + 3u]));
        }
        store_results(first_token + t, part, first_row + r, total);
    }
}
