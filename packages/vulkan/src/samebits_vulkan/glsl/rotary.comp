#version 450
// rotary. A thread takes two vectors of a head: four pairs, or eight elements that are only copied.
//
// A launch may have a part of the table. It then leaves the tokens of other parts alone.
#include "types.glsl"

CONSTANT(0) uint DTYPE = FLOAT32;

#define EACH_INPUT(DO) DO(0, X) DO(1, POSITIONS) DO(2, TABLE_ROWS)
#define EACH_OUTPUT(DO) DO(3, OUT)
#define ARGUMENTS                                                                          \
    uint tokens, heads, head_size, pairs, interleaved, token_pitch, head_pitch, out_pitch, \
        first_position, own_positions, all_positions
#include "memory.glsl"
#include "floats.glsl"
#include "vectors.glsl"

layout(local_size_x = THREADS) in;

// Two vectors of neighbouring pairs, as one of their first elements and one of their second.
void separate(inout vec4 a, inout vec4 b) {
    vec4 firsts = vec4(a.xz, b.xz);
    b = vec4(a.yw, b.yw), a = firsts;
}

void turn(inout vec4 a, inout vec4 b, uint entry, uint valid_pairs) {
    vec4 c = load_floats(TABLE_ROWS, FLOAT32, entry, min(2u * valid_pairs, 4u));
    vec4 s = load_floats(TABLE_ROWS, FLOAT32, entry + 4u, valid_items(4u, 2u * valid_pairs, 4u));
    separate(c, s);
    if (interleaved != 0u) separate(a, b);
    a = floored(a, ROTARY_FACTOR_FLOOR), b = floored(b, ROTARY_FACTOR_FLOOR);
    c = floored(c, ROTARY_FACTOR_FLOOR), s = floored(s, ROTARY_FACTOR_FLOOR);
    vec4 first = a * c - b * s, second = b * c + a * s;
    a = interleaved != 0u ? vec4(first.xy, second.xy).xzyw : first;
    b = interleaved != 0u ? vec4(first.zw, second.zw).xzyw : second;
}

void main() {
    uint turning = CEIL_DIV(pairs, 4u), head_items = turning + CEIL_DIV(head_size - 2u * pairs, 8u);
    uint item = gl_GlobalInvocationID.x % head_items, line = gl_GlobalInvocationID.x / head_items;
    uint head = line % heads, token = line / heads;
    if (token >= tokens) return;
    uint position = load_word(POSITIONS, token);
    bool is_inside = position < all_positions;
    if (is_inside && position - first_position >= own_positions) return;

    uvec2 columns = 2u * pairs + 8u * (item - turning) + uvec2(0u, 4u), ends = uvec2(head_size);
    if (item < turning) {
        columns = interleaved != 0u ? 8u * item + uvec2(0u, 4u) : 4u * item + uvec2(0u, pairs);
        ends = uvec2(interleaved != 0u ? 2u * pairs : pairs, 2u * pairs);
    }
    vec4 x[2];
    EACH(i, 2u) {
        x[i] = load_floats(X, DTYPE, token * token_pitch + head * head_pitch + columns[i],
                           valid_items(columns[i], ends[i], 4u));
    }
    if (!is_inside) {
        x[0] = x[1] = vec4(nan());
    } else if (item < turning) {
        uint entry = 2u * ((position - first_position) * pairs + 4u * item);
        turn(x[0], x[1], entry, valid_items(4u * item, pairs, 4u));
    } else {
        EACH(i, 8u) x[i / 4u][i % 4u] = flush(x[i / 4u][i % 4u]);
    }
    EACH(i, 2u) {
        if (columns[i] < ends[i])
            store_floats(OUT, DTYPE, token * out_pitch + head * head_size + columns[i], x[i],
                         valid_items(columns[i], ends[i], 4u));
    }
}
