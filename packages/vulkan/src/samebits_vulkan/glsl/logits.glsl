// What log_softmax and sample share. A workgroup takes one row of `size` logits.
#include "memory.glsl"
#include "floats.glsl"
#include "vectors.glsl"
#include "powers.glsl"
#include "reduce.glsl"

layout(local_size_x_id = 1) in;

// So many vectors are asked for at once, or each turn of a loop would wait for its own.
CONSTANT(2) uint AHEAD = 1u;

uint valid_logits(uint column) { return ALIGNED ? 4u : valid_items(column, size, 4u); }

// In a vector that starts within the row, those past its end are -inf. Subnormals stay as they are.
vec4 load_logits(uint column) {
    if (ALIGNED) column = min(column, size - 4u);
    uint valid = valid_logits(column);
    vec4 x = load_floats(LOGITS, DTYPE, gl_WorkGroupID.x * size + column, valid);
    EACH(i, 4u) x[i] = i < valid ? x[i] : uintBitsToFloat(SIGN | EXPONENT);
    return x;
}

// Does `statement` for each of this thread's vectors `x`, and its `column`.
#define EACH_VECTOR(statement)                                                    \
    [[dont_unroll]] for (uint first = 4u * gl_LocalInvocationIndex; first < size; \
                         first += 4u * AHEAD * GROUP_THREADS) {                   \
        vec4 loaded[AHEAD];                                                       \
        EACH(v, AHEAD) loaded[v] = load_logits(first + 4u * v * GROUP_THREADS);   \
        EACH(v, AHEAD) {                                                          \
            vec4 x = loaded[v];                                                   \
            uint column = first + 4u * v * GROUP_THREADS;                         \
            if (column < size) statement;                                         \
        }                                                                         \
    }

// Keys order as their logits do, with the zeros and subnormals equal and every NaN on top. The low
// bits that a narrow dtype lacks are zero.
uint key_of(float logit) {
    uint magnitude = magnitude_bits(flush(logit));
    return floatBitsToInt(logit) < 0 && !is_nan(logit) ? SIGN - magnitude : SIGN + magnitude;
}

float logit_of(uint key) { return uintBitsToFloat(key < SIGN ? SIGN - key | SIGN : key - SIGN); }

float largest_of(vec4 x) { return max(max(x.x, x.y), max(x.z, x.w)); }

// It is NaN if any is. Vulkan leaves open what max() makes of one, so a sum tells that.
float largest_logit() {
    float most = uintBitsToFloat(SIGN | EXPONENT), witness = 0.0;
    start_reducing();
    EACH_VECTOR((most = max(most, largest_of(x)), witness += sum_of_magnitudes(x)));
    uint key = key_of(is_nan(witness) ? witness : most);
    return logit_of(group_max(key));
}
