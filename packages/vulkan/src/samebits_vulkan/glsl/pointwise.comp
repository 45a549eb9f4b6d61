#version 450
// add and silu_mul, on rows that may lie apart. A thread takes a run of eight elements.
#include "types.glsl"

CONSTANT(0) uint DTYPE = FLOAT32;
CONSTANT(1) bool GATED = false;

#define EACH_INPUT(DO) DO(0, A) DO(1, B)
#define EACH_OUTPUT(DO) DO(2, OUT)
#define ARGUMENTS uint rows, columns, a_pitch, b_pitch, out_pitch
#include "memory.glsl"
#include "floats.glsl"
#include "vectors.glsl"
#include "powers.glsl"
#include "add.glsl"

layout(local_size_x = THREADS) in;

const float SILU_POWER = float(SILU_MUL_LARGEST_POWER);

float silu_divisor(float gate) {
    return 1.0 + exact_exp2(min(max(-gate * LOG2_E, -SILU_POWER), SILU_POWER));
}

float silu_mul(float gate, float up) {
    // A gate that is large enough to be infinite is divided by 1.
    float s = -gate * LOG2_E >= SILU_POWER ? 0.0 : divide(gate, silu_divisor(gate));
    float product = floored(s, SILU_MUL_FACTOR_FLOOR) * floored(up, SILU_MUL_FACTOR_FLOOR);
    return is_nan(gate) ? nan() : product;
}

// Vulkan holds it to 2 ulp. Unlike a division, it stays one instruction under float controls.
float guess_inverse_root(float value) { return inversesqrt(value); }

// That guess leaves a product at most 13 ulp off. It then rounds to the same bf16 unless it is
// within MARGIN of a tie, so `divide` is needed only then, or beside a floor or a limit.
vec4 silu_mul(uint dtype, vec4 gate, vec4 up) {
    const uint MARGIN = 16u, TIE = 0x8000u;
    // Below it nothing overflows, and a gate whose z was clamped gives an s under `least`'s bound.
    const float LARGEST = 8192.0;
    if (dtype == BFLOAT16) {
        vec4 product;
        float least = 1.0;
        uint past_tie = ~0u;
        EACH(i, 4u) {
            float root = guess_inverse_root(silu_divisor(gate[i])), s = gate[i] * root * root;
            product[i] = s * up[i];
            least = min(least, min(abs(s), abs(up[i])));
            past_tie = min(past_tie, floatBitsToUint(product[i]) + TIE + MARGIN << 16u);
        }
        bool is_small = is_below(sum_of_magnitudes(gate) + sum_of_magnitudes(up), LARGEST);
        if (is_small && least > 2.0 * SILU_MUL_FACTOR_FLOOR && past_tie >= 2u * MARGIN << 16u)
            return product;
        ONE_BY_ONE(silu_mul, gate, up);
    } else {
        EACH(i, 4u) gate[i] = silu_mul(gate[i], up[i]);
    }
    return gate;
}

void main() {
    uint row_runs = CEIL_DIV(columns, 8u), row = GATED ? gl_GlobalInvocationID.x / row_runs : 0u;
    uint column = 8u * (gl_GlobalInvocationID.x - row * row_runs);
    if (row >= rows || column >= columns) return;
    uint valid = ALIGNED ? 8u : min(columns - column, 8u);
    Run a = load_run(A, DTYPE, row * a_pitch + column, valid);
    Run b = load_run(B, DTYPE, row * b_pitch + column, valid);
    EACH(v, 2u) a[v] = GATED ? silu_mul(DTYPE, a[v], b[v]) : add(DTYPE, a[v], b[v]);
    store_run(OUT, DTYPE, row * out_pitch + column, a, valid);
}
