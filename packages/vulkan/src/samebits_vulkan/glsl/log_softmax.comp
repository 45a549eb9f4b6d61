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

// log_softmax.sum. A term has too many bits to round at once, so it is split exactly in two. The
// high part is even, and so changes no tie. The term of a -inf is 0.
uvec2 sum_of_terms(vec4 d) {
    uint high = 0u, low = 0u;
    EACH(i, 4u) {
        float z = max(d[i] * LOG2_E, float(int(LOG_SOFTMAX_LEAST_POWER)));
        float term = exact_exp2(z) * LOG_SOFTMAX_UNIT;
        int whole = int(term * power_of_two(-int(LOW_BITS)));
        high += whole, low += nearest_integer(term - float(whole) * power_of_two(int(LOW_BITS)));
    }
    return plus(times(high, 1u << LOW_BITS), widen(low));
}

void main() {
    float top = largest_logit();
    uvec2 own = uvec2(0u), total;
    EACH_COLUMN(column) own = plus(own, sum_of_terms(load_logits(column) - top));
    sum_before(own, total);
    float logarithm = exact_log(to_float(total) * power_of_two(-int(LOG_SOFTMAX_UNIT_LOG2)));
    EACH_COLUMN(column) {
        vec4 y = floored((load_logits(column) - top) - logarithm, uintBitsToFloat(SMALLEST_NORMAL));
        store_floats(OUT, FLOAT32, gl_WorkGroupID.x * size + column,
                     is_finite(top) ? y : vec4(nan()), valid_items(column, size, 4u));
    }
}
