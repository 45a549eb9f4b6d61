// What every shader starts with.
//
// `samebits_vulkan.specialization` writes spec.glsl: the spec's constants, and one specialization
// constant for each fact of a format. So one binary serves every format of its families, and the
// driver folds away what a format lacks. Ids below 32 are each shader's own.
#extension GL_EXT_control_flow_attributes : require
#include "spec.glsl"

#define UNROLL [[unroll]]
#define EACH(index, count) UNROLL for (uint index = 0u; index < count; ++index)
#define CONSTANT(id) layout(constant_id = id) const
// Built-in functions cannot stand in the expression of a specialization constant.
#define LARGER(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1u) / (b))
// Never none, and a multiple of four, so that the next array can be accessed wide.
#define SHARED_WORDS(count) (CEIL_DIV(LARGER(count, 1u), 4u) * 4u)
#define ITEM_BYTES(dtype)                             \
    ((dtype) == FLOAT32 || (dtype) == INT32      ? 4u \
     : (dtype) == FLOAT16 || (dtype) == BFLOAT16 ? 2u \
                                                 : 1u)

// `Piece` of the spec, with its lanes as the first one's bit and a step, modulo 2^32.
struct Piece {
    uint byte, count, bits, lanes, lane_bit, lane_step, run, first, shift;
};

// A field of the format. With no pieces, its plane is a plain array.
struct Field {
    uint dtype, bits, elems, record_values, record_bytes, piece_count;
    Piece pieces[MOST_PIECES];
};

const bool HAS_SUB_SCALE = SUB_SCALE_DTYPE != ABSENT, HAS_MINIMUM = MINIMUM_DTYPE != ABSENT;
const bool HAS_SUB_MINIMUM = SUB_MINIMUM_DTYPE != ABSENT, HAS_SUM = SUM_DTYPE != ABSENT;
const bool HAS_ZERO_POINT = ZERO_POINT_DTYPE != ABSENT, HAS_GROUP = GROUP_DTYPE != ABSENT;
const bool NESTED = NESTED_SCALE_DTYPE != ABSENT;

// A byte times this fills a word.
const uint EACH_BYTE = 0x01010101u;

// How many of the `most` items from `first` on lie within `count`.
uint valid_items(uint first, uint count, uint most) {
    return first < count ? min(count - first, most) : 0u;
}

uint low_bits(uint count) { return count >= 32u ? ~0u : (1u << count) - 1u; }

// Item `i` of `bits` bits. With the loops around them unrolled, both are a shift and a mask.
uint get_item(uvec4 chunk, uint bits, uint i) {
    return chunk[i * bits / 32u] >> (i * bits % 32u) & low_bits(bits);
}

// Into bits that are still zero.
void put_item(inout uvec4 chunk, uint bits, uint i, uint item) {
    chunk[i * bits / 32u] |= (item & low_bits(bits)) << (i * bits % 32u);
}
