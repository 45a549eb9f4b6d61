#version 450
// The casts that map items to items, and the copy of dense bytes.
//
// Each turns FIRST_BYTES of one input, and SECOND_BYTES of another if it has one, into OUT_BYTES.
// Missing input reads as zero, and output past the end is not stored. A thread takes CHUNKS such
// pieces, and asks for all their bytes before it uses any.
#include "types.glsl"

CONSTANT(0) uint CAST = CAST_RESIZE;
CONSTANT(1) uint FIRST_BYTES = 16u;
CONSTANT(2) uint SECOND_BYTES = 0u;
CONSTANT(3) uint OUT_BYTES = 16u;
CONSTANT(4) uint ITEMS = 1u;
CONSTANT(5) uint CHUNKS = 1u;

#define EACH_INPUT(DO) DO(0, FIRST) DO(1, SECOND)
#define EACH_OUTPUT(DO) DO(2, OUT)
#define ARGUMENTS uint first_size, second_size, out_size
#include "memory.glsl"
#include "floats.glsl"

layout(local_size_x = THREADS) in;

const uint FIRST_BITS = 8u * FIRST_BYTES / ITEMS, SECOND_BITS = 8u * SECOND_BYTES / ITEMS;
const uint OUT_BITS = 8u * OUT_BYTES / ITEMS;

uint fuse_scale_and_zero(uint scale, uint zero) {
    uint wide_zero = floatBitsToUint(upcast(SECOND_BITS == 8u ? UINT8 : FLOAT16, zero));
    uint offset = downcast(FLOAT16, uintBitsToFloat(wide_zero ^ SIGN) * upcast(FLOAT16, scale));
    // Without zeros this is a product with a constant -0, whose sign a driver may lose.
    if (SECOND_BITS == 0u) {
        offset = (scale & F16_INFINITY) == F16_INFINITY ? NAN_F16 : ~scale & 0x8000u;
    }
    return ((scale & 0x7fffu) > F16_INFINITY ? NAN_F16 : scale) | offset << 16u;
}

uvec4 apply(uvec4 first, uvec4 second) {
    uvec4 chunk = uvec4(0u);
    UNROLL for (uint i = 0u; i < ITEMS; ++i) {
        uint a = get_item(first, FIRST_BITS, i), b = get_item(second, SECOND_BITS, i);
        if (CAST == CAST_INTERLEAVE) {
            put_item(chunk, FIRST_BITS, 2u * i, a);
            put_item(chunk, FIRST_BITS, 2u * i + 1u, b);
        } else if (CAST == CAST_FUSE) {
            put_item(chunk, OUT_BITS, i, fuse_scale_and_zero(a, b));
        } else if (CAST == CAST_ADJUST) {
            int exponent = int(a) - int(UE8M0_BIAS_DIFFERENCE);
            put_item(chunk, OUT_BITS, i, uint(clamp(exponent, 0, int(UE8M0_LARGEST_EXPONENT))));
        } else {
            put_item(chunk, OUT_BITS, i, a);  // Zero-extends, or keeps the low bits.
        }
    }
    return chunk;
}

uint piece(uint c) { return (gl_WorkGroupID.x * CHUNKS + c) * THREADS + gl_LocalInvocationIndex; }

uvec4 load_piece(uint slot, uint c, uint bytes, uint size) {
    return load_chunk(slot, piece(c) * bytes, bytes, valid_items(piece(c) * bytes, size, bytes));
}

void main() {
    uvec4 first[CHUNKS], second[CHUNKS];
    UNROLL for (uint c = 0u; c < CHUNKS; ++c) {
        first[c] = load_piece(FIRST, c, FIRST_BYTES, first_size);
        second[c] =
            SECOND_BYTES > 0u ? load_piece(SECOND, c, SECOND_BYTES, second_size) : uvec4(0u);
    }
    UNROLL for (uint c = 0u; c < CHUNKS; ++c) {
        uint at = piece(c) * OUT_BYTES;
        store_chunk(OUT, at, OUT_BYTES, apply(first[c], second[c]),
                    valid_items(at, out_size, OUT_BYTES));
    }
}
