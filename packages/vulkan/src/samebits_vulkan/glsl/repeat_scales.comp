#version 450
// blockscale_to_groupscale: each scale, rounded to OUT_DTYPE, `block` times over.
#include "types.glsl"

CONSTANT(0) uint X_DTYPE = FLOAT32;
CONSTANT(1) uint OUT_DTYPE = FLOAT16;
CONSTANT(2) uint CHUNKS = 1u;

#define EACH_INPUT(DO) DO(0, SCALES)
#define EACH_OUTPUT(DO) DO(1, OUT)
// `skipped` repeats of the first scale lie before this part of the output.
#define ARGUMENTS uint block, skipped, count
#include "memory.glsl"
#include "floats.glsl"

layout(local_size_x = THREADS) in;

const uint ITEMS = 8u;

uint rounded(uint index) {
    return downcast(OUT_DTYPE,
                    flush(upcast(X_DTYPE, load_item(SCALES, ITEM_BYTES(X_DTYPE), index))));
}

void main() {
    UNROLL for (uint c = 0u; c < CHUNKS; ++c) {
        uint first = ((gl_WorkGroupID.x * CHUNKS + c) * THREADS + gl_LocalInvocationIndex) * ITEMS;
        uint valid = valid_items(first, count, ITEMS);
        // Past the end, the last scale stands in, so that no load waits for a branch.
        uint position = min(first, count - 1u) + skipped;
        uint source = position / block, left = (source + 1u) * block - position;
        uint bits = rounded(source);
        uvec4 chunk = uvec4(bits << 16u | bits);
        if (left < valid) {
            // Each item enters at the top, and all have moved into place after ITEMS turns.
            [[dont_unroll]] for (uint i = 0u; i < ITEMS; ++i, --left) {
                if (left == 0u && i < valid) bits = rounded(++source), left = block;
                chunk = chunk >> 16u | uvec4(chunk.yzw, bits) << 16u;
            }
        }
        store_chunk(OUT, 2u * first, 16u, chunk, 2u * valid);
    }
}
