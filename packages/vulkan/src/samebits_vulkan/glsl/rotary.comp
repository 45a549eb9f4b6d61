#version 450
// rotary. A thread takes two vectors of HEADS heads: four pairs, or eight elements that are only
// copied. With ALIGNED, all vectors are whole.
//
// A launch may have a part of the table. It then leaves the tokens of other parts alone.
#include "types.glsl"

CONSTANT(0) uint DTYPE = FLOAT32;
CONSTANT(1) uint HEADS = 1u;
CONSTANT(2) bool INTERLEAVED = false;

#define EACH_INPUT(DO) DO(0, X) DO(1, POSITIONS) DO(2, TABLE_ROWS)
#define EACH_OUTPUT(DO) DO(3, OUT)
#define ARGUMENTS                                                                             \
    uint tokens, heads, head_size, pairs, token_pitch, head_pitch, out_pitch, first_position, \
        own_positions, all_positions
#include "memory.glsl"
#include "floats.glsl"
#include "vectors.glsl"

layout(local_size_x = THREADS) in;

// Two vectors of neighbouring pairs, as one of their first elements and one of their second.
void separate(inout vec4 a, inout vec4 b) {
    vec4 firsts = vec4(a.xz, b.xz);
    b = vec4(a.yw, b.yw), a = firsts;
}

void turn(inout vec4 a, inout vec4 b, vec4 c, vec4 s) {
    if (INTERLEAVED) separate(a, b);
    a = floored(a, ROTARY_FACTOR_FLOOR), b = floored(b, ROTARY_FACTOR_FLOOR);
    vec4 first = a * c - b * s, second = b * c + a * s;
    a = INTERLEAVED ? vec4(first.xy, second.xy).xzyw : first;
    b = INTERLEAVED ? vec4(first.zw, second.zw).xzyw : second;
}

void main() {
    uint turning = CEIL_DIV(pairs, 4u), head_items = turning + CEIL_DIV(head_size - 2u * pairs, 8u);
    uint item = gl_GlobalInvocationID.x % head_items, line = gl_GlobalInvocationID.x / head_items;
    uint token_lines = CEIL_DIV(heads, HEADS), head = line % token_lines * HEADS;
    uint token = line / token_lines;
    if (token >= tokens) return;
    uint position = load_word(POSITIONS, token);

    uvec2 columns = 2u * pairs + 8u * (item - turning) + uvec2(0u, 4u), ends = uvec2(head_size);
    if (item < turning) {
        columns = INTERLEAVED ? 8u * item + uvec2(0u, 4u) : 4u * item + uvec2(0u, pairs);
        ends = uvec2(INTERLEAVED ? 2u * pairs : pairs, 2u * pairs);
    }
    uvec2 valid = uvec2(valid_items(columns.x, ends.x, 4u), valid_items(columns.y, ends.y, 4u));
    if (ALIGNED) valid = uvec2(4u);
    vec4 x[HEADS][2];
    EACH(h, HEADS) {
        uint at = token * token_pitch + min(head + h, heads - 1u) * head_pitch;
        EACH(i, 2u) x[h][i] = load_floats(X, DTYPE, at + columns[i], valid[i]);
    }
    bool is_inside = position < all_positions;
    if (is_inside && position - first_position >= own_positions) return;
    if (!is_inside) {
        EACH(h, HEADS) x[h][0] = x[h][1] = vec4(nan());
    } else if (item < turning) {
        uint entry = 2u * ((position - first_position) * pairs + 4u * item);
        Run own = load_run(TABLE_ROWS, FLOAT32, entry, 2u * valid_items(4u * item, pairs, 4u));
        separate(own[0], own[1]);
        EACH(i, 2u) own[i] = floored(own[i], ROTARY_FACTOR_FLOOR);
        EACH(h, HEADS) turn(x[h][0], x[h][1], own[0], own[1]);
    } else {
        EACH(h, HEADS)
            EACH(i, 8u) x[h][i / 4u][i % 4u] = flush(x[h][i / 4u][i % 4u]);
    }
    EACH(h, HEADS) {
        uint at = token * out_pitch + (head + h) * head_size;
        EACH(i, 2u) {
            if (head + h < heads && valid[i] > 0u)
                store_floats(OUT, DTYPE, at + columns[i], x[h][i], valid[i]);
        }
    }
}
