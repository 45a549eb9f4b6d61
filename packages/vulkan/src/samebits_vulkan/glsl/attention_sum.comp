#version 450
// Adds the terms that attention_tiles.glsl has stored, in order. A thread takes a vector of a row.
#include "types.glsl"

// So many tiles are loaded together, since each sum would otherwise wait for its own loads.
CONSTANT(0) uint AHEAD = 1u;
CONSTANT(1) uint GROUP_THREADS = 64u;

#define EACH_INPUT(DO) DO(0, TERMS)
#define EACH_OUTPUT(DO) DO(1, OUT)
#define ARGUMENTS uint rows, head_size, row_words, dtype
#include "attention_order.glsl"

layout(local_size_x_id = 1) in;

uvec4 load_vector(uint word) { return read_quad(TERMS, address_of(TERMS, 4u * word) / 16u); }

void main() {
    uint index = 4u * (gl_WorkGroupID.x * GROUP_THREADS + gl_LocalInvocationIndex);
    uint row = index / head_size, column = index % head_size;
    if (row >= rows) return;
    uvec4 header = load_vector(row * row_words);
    uint tiles = header.x;
    Totals totals = Totals(NO_SCORE, uintBitsToFloat(header.y));
    vec4 o = vec4(0.0);
    for (uint first = 0u; first < tiles; first += AHEAD) {
        vec4 terms[AHEAD], pv[AHEAD];
        EACH(i, AHEAD) {
            uint at = row * row_words + term_at(min(first + i, tiles - 1u), head_size);
            terms[i] = uintBitsToFloat(load_vector(at));
            pv[i] = uintBitsToFloat(load_vector(at + 4u + column));
        }
        EACH(i, AHEAD) {
            if (first + i < tiles) {
                vec2 factors = add_term(totals, Term(terms[i].x, terms[i].y, terms[i].z));
                o = o * factors.x + pv[i] * factors.y;
            }
        }
    }
    store_result(dtype, index, o, final_factor(totals));
}
