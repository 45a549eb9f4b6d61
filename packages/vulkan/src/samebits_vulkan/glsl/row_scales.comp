#version 450
// The G of quantize.scaled_minifloat, from the tensor's amax. A thread gives it to one row.
#include "types.glsl"

#define EACH_INPUT(DO) DO(0, AMAX)
#define EACH_OUTPUT(DO) DO(1, ROW_SCALE)
#define ARGUMENTS uint rows
#include "memory.glsl"
#include "floats.glsl"

layout(local_size_x = THREADS) in;

void main() {
    if (gl_GlobalInvocationID.x >= rows) return;
    float amax = uintBitsToFloat(load_word(AMAX, 0u));
    uint bits = floatBitsToUint(divide(amax, LARGEST_LEVEL * LARGEST_E4M3_SCALE));
    bits = !is_finite(amax) ? NAN_F32 : is_below(amax, BLOCK_FLOOR) ? 0u : bits;
    store_item(ROW_SCALE, 4u, gl_GlobalInvocationID.x, bits);
}
