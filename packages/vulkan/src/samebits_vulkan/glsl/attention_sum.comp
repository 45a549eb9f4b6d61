#version 450
// Adds the terms that attention_dots.glsl has stored. A workgroup takes 16 columns of a row.
//
// A tile's factors depend only on the largest m before it, so each thread scales one tile's terms.
// That leaves a product and a sum for each tile to be done in order.
#include "types.glsl"

CONSTANT(0) uint GROUP_THREADS = 64u;
CONSTANT(1) uint DTYPE = LATE_DTYPE;

#define EACH_INPUT(DO) DO(0, TERMS)
#define EACH_OUTPUT(DO) DO(1, OUT)
#define ARGUMENTS uint head_size, row_words, late_dtype
#include "attention_order.glsl"

layout(local_size_x_id = 0) in;

const uint VECTORS = 4u, STEP = 8u;
shared float ms[GROUP_THREADS], decays[GROUP_THREADS], ls[GROUP_THREADS];
shared vec4 pvs[VECTORS][GROUP_THREADS + 1u];

vec4 load_vector(uint word) {
    return uintBitsToFloat(read_quad(TERMS, address_of(TERMS, 4u * word) / 16u));
}

void main() {
    uint own = gl_LocalInvocationIndex, index = 4u * VECTORS * gl_WorkGroupID.x;
    uint row_at = index / head_size * row_words, column = index % head_size;
    uvec4 header = read_quad(TERMS, address_of(TERMS, 4u * row_at) / 16u);
    Totals totals = Totals(NO_SCORE, uintBitsToFloat(header.y));
    vec4 o = vec4(0.0);
    [[dont_unroll]] for (uint first = 0u; first < header.x; first += GROUP_THREADS) {
        // A tile past the last changes nothing.
        uint count = min(header.x - first, GROUP_THREADS);
        uint at = row_at + term_at(first + min(own, count - 1u), head_size);
        vec4 term = load_vector(at), pv[VECTORS];
        EACH(v, VECTORS) pv[v] = load_vector(at + 4u + column + 4u * v);
        if (own >= count) term = vec4(NO_SCORE, 0.0, 0.0, 0.0);
        ms[own] = term.x;
        barrier();
        Totals alone = Totals(totals.m, 0.0);
        [[dont_unroll]] for (uint step = 0u; step < count; step += STEP) {
            EACH(i, STEP) {
                totals.m = max(totals.m, ms[step + i]);
                if (step + i < own) alone.m = totals.m;
            }
        }
        vec2 factors = add_term(alone, Term(term.x, term.y, term.z));
        decays[own] = factors.x, ls[own] = alone.l;
        EACH(v, VECTORS) pvs[v][own] = pv[v] * factors.y;
        barrier();
        [[dont_unroll]] for (uint step = 0u; own < VECTORS && step < count; step += STEP) {
            EACH(i, STEP) {
                o = o * decays[step + i] + pvs[own][step + i];
                totals.l = totals.l * decays[step + i] + ls[step + i];
            }
        }
    }
    uint dtype = DTYPE != LATE_DTYPE ? DTYPE : late_dtype;
    if (own < VECTORS) store_result(dtype, index + 4u * own, o, final_factor(totals));
}
