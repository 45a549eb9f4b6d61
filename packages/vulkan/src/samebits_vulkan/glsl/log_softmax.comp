#version 450
// log_softmax. A row is read thrice: for its largest element, for the sum, and for the result.
#include "types.glsl"

CONSTANT(0) uint DTYPE = FLOAT32;
CONSTANT(1) uint GROUP_THREADS = THREADS;

#define EACH_INPUT(DO) DO(0, LOGITS)
#define EACH_OUTPUT(DO) DO(1, OUT)
#define ARGUMENTS uint size
#include "logits.glsl"

const uint LOW_BITS = LOG_SOFTMAX_UNIT_LOG2 / 2u;

// log_softmax.sum. A term has too many bits to round at once, so it is split exactly in two, each
// by a number whose last bit is its unit. The high part is even, and so changes no tie. The term of
// a -inf is 0.
uvec2 sum_of_terms(vec4 d) {
    const float LOW_ROUNDER = ROUNDER / LOG_SOFTMAX_UNIT;
    const float HIGH_ROUNDER = LOW_ROUNDER * float(1u << LOW_BITS);
    int high = 0, low = 0;
    EACH(i, 4u) {
        float term = exact_exp2(max(d[i] * LOG2_E, float(int(LOG_SOFTMAX_LEAST_POWER))));
        float whole = term + HIGH_ROUNDER, rest = (term - (whole - HIGH_ROUNDER)) + LOW_ROUNDER;
        high += floatBitsToInt(whole) - floatBitsToInt(HIGH_ROUNDER);
        low += floatBitsToInt(rest) - floatBitsToInt(LOW_ROUNDER);
    }
    return plus(times(high, 1u << LOW_BITS), uvec2(low, low >> 31));
}

void store_results(uint column, uvec4 bits) {
    store_chunk(OUT, 4u * (gl_WorkGroupID.x * size + column), 16u, bits, 4u * valid_logits(column));
}

// A subnormal logit needs no flush. It can change only a d so small that its term is the largest
// one's, and such a d either vanishes beside the logarithm or is floored.
void main() {
    float top = largest_logit(), logarithm = 0.0;
    uvec2 sum = uvec2(0u);
    EACH_VECTOR(sum = plus(sum, sum_of_terms(x - top)));
    sum = group_sum(sum);
    if (gl_LocalInvocationIndex == 0u)
        logarithm = exact_log(to_float(sum) * power_of_two(-int(LOG_SOFTMAX_UNIT_LOG2)));
    logarithm = from_first_thread(logarithm);
    if (is_finite(top) && logarithm > 0.0) {
        EACH_VECTOR(store_results(column, floatBitsToUint((x - top) - logarithm)));
    } else {
        // Only here can a result be zero or subnormal.
        [[dont_unroll]] for (uint column = 4u * gl_LocalInvocationIndex; column < size;
                             column += 4u * GROUP_THREADS) {
            vec4 y = floored(load_logits(column) - top, uintBitsToFloat(SMALLEST_NORMAL));
            store_results(column, is_finite(top) ? floatBitsToUint(y) : uvec4(NAN_F32));
        }
    }
}
