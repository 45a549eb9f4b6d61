// What log_softmax and sample share. A workgroup takes one row of `size` logits.
#include "memory.glsl"
#include "floats.glsl"
#include "vectors.glsl"
#include "powers.glsl"
#include "scan.glsl"

layout(local_size_x_id = 1) in;

#define EACH_COLUMN(column) \
    for (uint column = 4u * gl_LocalInvocationIndex; column < size; column += 4u * GROUP_THREADS)

shared uint top_key;

// Past the row's end they are -inf.
vec4 load_logits(uint column) {
    uint valid = valid_items(column, size, 4u);
    vec4 x = load_floats(LOGITS, DTYPE, gl_WorkGroupID.x * size + column, valid);
    EACH(i, 4u) x[i] = i < valid ? flush(x[i]) : uintBitsToFloat(SIGN | EXPONENT);
    return x;
}

// Keys order as their logits do, with the two zeros equal and every NaN on top. The low bits that a
// narrow dtype lacks are zero.
uint key_of(float logit) {
    uint magnitude = magnitude_bits(logit);
    return floatBitsToInt(logit) < 0 && !is_nan(logit) ? SIGN - magnitude : SIGN + magnitude;
}

float logit_of(uint key) { return uintBitsToFloat(key < SIGN ? SIGN - key | SIGN : key - SIGN); }

float largest_logit() {
    if (gl_LocalInvocationIndex == 0u) top_key = 0u;
    barrier();
    uint key = 0u;
    EACH_COLUMN(column) {
        vec4 x = load_logits(column);
        EACH(i, 4u) key = max(key, key_of(x[i]));
    }
    atomicMax(top_key, key);
    barrier();
    return logit_of(top_key);
}
