// matmul by dot products of four bytes. The including shader defines `dot4`.
//
// A thread takes one slice of one weight row, for TOKENS tokens. Neighbouring threads take
// neighbouring rows, so weights load coalesced and x is a broadcast. The slices meet in shared
// memory, where they are added in order. No subgroup operation is used.
//
// Every product and sum of floats here is a step of the spec. None may be fused or reordered.
#include "product.glsl"

CONSTANT(2) uint GROUP_THREADS = THREADS;
CONSTANT(3) uint TOKENS = 1u;
// The codes of this many terms are asked for before any is used.
CONSTANT(4) uint STEP_TERMS = 1u;
// Whether blocks cross rows (matmul.overlap).
CONSTANT(5) bool CROSSING = false;

layout(local_size_x_id = 2) in;

const uint ROWS = GROUP_THREADS / SLICES, STEP_CHUNKS = STEP_TERMS * TERM_CHUNKS;

shared uint sums[SLICES][TOKENS][ROWS];

uint first_token;

// Tokens past M repeat the last one, so that loads need no mask.
uint token_of(uint t) { return min(first_token + t, m - 1u); }

int dot16(uvec4 a, uvec4 b, int sum) {
    return dot4(a.w, b.w, dot4(a.z, b.z, dot4(a.y, b.y, dot4(a.x, b.x, sum))));
}

void add_dots(inout int dots[TOKENS], Codes w, uint column) {
    UNROLL for (uint t = 0u; t < TOKENS; ++t) {
        dots[t] = dot16(w.low, load_x(token_of(t), column), dots[t]);
        dots[t] = dot16(w.high, load_x(token_of(t), column + 16u), dots[t]);
    }
}

void add_term(inout float totals[TOKENS], int dots[TOKENS], vec2 w, uint column) {
    UNROLL for (uint t = 0u; t < TOKENS; ++t) {
        totals[t] += term_value(float(dots[t]), w, x_factors(load_x_factors(token_of(t), column)));
    }
}

// The mask of 16 columns from `column` on that lie before `end`.
uvec4 before(uint column, uint end) {
    uint valid = valid_items(column, end, 16u);
    return uvec4(valid_mask(0u, valid), valid_mask(1u, valid), valid_mask(2u, valid), valid_mask(3u, valid));
}

// Each overlap of a weight block and a block of x is a term. Such weights are rare, so this walks
// the chunks of one at a time, and masks the codes outside it.
void add_crossing_terms(inout float totals[TOKENS], uint row, uint start, uint end) {
    uint row_start = skipped + row * k;
    while (start < end) {
        uint block = (row_start + start) >> block_shift;
        uint stop = min(min(((block + 1u) << block_shift) - row_start, end),
                        (start / TERM_ELEMS + 1u) * TERM_ELEMS);
        int dots[TOKENS];
        UNROLL for (uint t = 0u; t < TOKENS; ++t) dots[t] = 0;
        UNROLL for (uint c = 0u; c < TERM_CHUNKS; ++c) {
            uint column = start / TERM_ELEMS * TERM_ELEMS + c * CHUNK_ELEMS;
            Codes w = unpack(load_codes(row, column), 0u);
            w.low &= before(column, stop) & ~before(column, start);
            w.high &= before(column + 16u, stop) & ~before(column + 16u, start);
            add_dots(dots, w, column);
        }
        uint scale = load_item(FACTORS, ITEM_BYTES(SCALE_DTYPE), block);
        add_term(totals, dots, weight_factors(StoredFactors(scale, 0u, 0u, 0u, 0u)), start);
        start = stop;
    }
}

void main() {
    // Workgroups that share weights are neighbours, so that those are read from memory once.
    uint token_groups = CEIL_DIV(m, TOKENS), first_row = gl_WorkGroupID.x / token_groups * ROWS;
    first_token = gl_WorkGroupID.x % token_groups * TOKENS;
    uint own = gl_LocalInvocationIndex, slice = own / ROWS, row = min(first_row + own % ROWS, n - 1u);
    uint start = slice_start(slice), end = slice_start(slice + 1u);
    share_table(GROUP_THREADS);

    float totals[TOKENS];
    int dots[TOKENS];
    UNROLL for (uint t = 0u; t < TOKENS; ++t) totals[t] = 0.0, dots[t] = 0;
    if (CROSSING) add_crossing_terms(totals, row, start, end);
    for (uint step = start; !CROSSING && step < end; step += STEP_TERMS * TERM_ELEMS) {
        Codes codes[STEP_CHUNKS];
        StoredFactors factors[STEP_TERMS];
        UNROLL for (uint c = 0u; c < STEP_CHUNKS; ++c) codes[c] = load_codes(row, step + c * CHUNK_ELEMS);
        UNROLL for (uint i = 0u; i < STEP_TERMS; ++i) {
            if (!WHOLE_ROW) factors[i] = load_factors(row, step + i * TERM_ELEMS);
        }
        UNROLL for (uint i = 0u; i < STEP_TERMS; ++i) {
            uint column = step + i * TERM_ELEMS;
            UNROLL for (uint c = 0u; c < TERM_CHUNKS; ++c) {
                Codes w = unpack(codes[i * TERM_CHUNKS + c], factors[i].zero_point);
                add_dots(dots, w, column + c * CHUNK_ELEMS);
            }
            if (!WHOLE_ROW) {
                if (X_WHOLE || column < end) add_term(totals, dots, weight_factors(factors[i]), column);
                UNROLL for (uint t = 0u; t < TOKENS; ++t) dots[t] = 0;
            }
        }
    }

    UNROLL for (uint t = 0u; t < TOKENS; ++t) {
        sums[slice][t][own % ROWS] = WHOLE_ROW ? uint(dots[t]) : floatBitsToUint(totals[t]);
    }
    barrier();
    if (own < TOKENS * ROWS / 4u) {
        uint t = 4u * own / ROWS, r = 4u * own % ROWS;
        uvec4 total = uvec4(0u);
        UNROLL for (uint s = 0u; s < SLICES; ++s) {
            total = add_sums(total, uvec4(sums[s][t][r], sums[s][t][r + 1u], sums[s][t][r + 2u], sums[s][t][r + 3u]));
        }
        store_results(first_token + t, first_row + r, total);
    }
}
