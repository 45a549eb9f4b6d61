#version 450
// center: the offset of nested scales, and their differences from it (quantize.nested_offset).
//
// A workgroup adds one subtree of the spec's sum, and counts the scales that it kept. Later
// dispatches do the same to those sums, until one workgroup has them all and stores the mean.
#include "types.glsl"

CONSTANT(0) bool SUBTRACTS = false;

#define EACH_INPUT(DO) DO(0, VALUES) DO(1, COUNTS) DO(2, MEAN)
#define EACH_OUTPUT(DO) DO(3, OUT) DO(4, OUT_COUNTS)
#define ARGUMENTS uint count, is_first, is_last
#include "memory.glsl"
#include "floats.glsl"

layout(local_size_x = THREADS) in;

const uint RUN = CENTER_RUN_ELEMS;

shared float sums[THREADS];
shared uint counts[THREADS];

// Vulkan leaves the rounding of a conversion open. These two are exact, and the sum rounds.
float nearest_float(uint number) {
    return float(number >> 16u) * 65536.0 + float(number & 0xffffu);
}

float offset_of(float sum, uint kept) {
    if (kept == 0u || !is_finite(sum)) return 0.0;
    return zero_below(divide(sum, nearest_float(kept)), BLOCK_FLOOR);
}

// Leaves the workgroup's sum and count with its first thread.
void add_subtree(inout float sum, inout uint kept) {
    uint own = gl_LocalInvocationIndex;
    sums[own] = sum, counts[own] = kept;
    for (uint apart = 1u; apart < THREADS; apart *= 2u) {
        barrier();
        if (own % (2u * apart) == 0u) {
            sum += sums[own + apart], kept += counts[own + apart];
            // No scale is negative, so an outer block's sum is NaN only if one of them is.
            if (2u * apart * RUN == BLOCK_ELEMS && is_nan(sum)) sum = 0.0, kept = 0u;
            sums[own] = sum, counts[own] = kept;
        }
    }
}

void main() {
    uint first = gl_GlobalInvocationID.x * RUN, valid = valid_items(first, count, RUN);
    vec4 values = uintBitsToFloat(load_chunk(VALUES, 4u * first, 16u, 4u * valid));
    if (SUBTRACTS) {
        vec4 centered = values - uintBitsToFloat(load_word(MEAN, 0u));
        store_chunk(OUT, 4u * first, 16u, floatBitsToUint(centered), 4u * valid);
        return;
    }
    uint kept = valid;
    if (is_first == 0u) {
        uvec4 each = load_chunk(COUNTS, 4u * first, 16u, 4u * valid);
        kept = each.x + each.y + each.z + each.w;
    }
    float sum = (values.x + values.y) + (values.z + values.w);
    add_subtree(sum, kept);
    if (gl_LocalInvocationIndex > 0u) return;
    store_item(OUT, 4u, gl_WorkGroupID.x,
               floatBitsToUint(is_last == 0u ? sum : offset_of(sum, kept)));
    if (is_last == 0u) store_item(OUT_COUNTS, 4u, gl_WorkGroupID.x, kept);
}
