#version 450
// add and silu_mul, on rows that may lie apart. A thread takes VECTORS vectors of four elements.
#include "types.glsl"

CONSTANT(0) uint DTYPE = FLOAT32;
CONSTANT(1) bool GATED = false;
CONSTANT(2) uint VECTORS = 1u;

#define EACH_INPUT(DO) DO(0, A) DO(1, B)
#define EACH_OUTPUT(DO) DO(2, OUT)
#define ARGUMENTS uint rows, columns, a_pitch, b_pitch, out_pitch
#include "memory.glsl"
#include "floats.glsl"
#include "vectors.glsl"
#include "powers.glsl"

layout(local_size_x = THREADS) in;

float add(float a, float b) {
    if (DTYPE == FLOAT16) return a + b;
    a = flush(a), b = flush(b);
    // A device that flushes a subnormal sum need not keep its sign, which is the larger term's.
    float sum = a + b, larger = magnitude_bits(a) > magnitude_bits(b) ? a : b;
    bool is_tiny = magnitude_bits(sum) < SMALLEST_NORMAL && magnitude_bits(a) != magnitude_bits(b);
    return is_tiny ? uintBitsToFloat(floatBitsToUint(larger) & SIGN) : sum;
}

float silu_mul(float gate, float up) {
    const float MOST = float(SILU_MUL_LARGEST_POWER);
    float z = -gate * LOG2_E;
    // A gate that is large enough to be infinite is divided by 1.
    float s = z >= MOST ? 0.0 : divide(gate, 1.0 + exact_exp2(max(z, -MOST)));
    float product = floored(s, SILU_MUL_FACTOR_FLOOR) * floored(up, SILU_MUL_FACTOR_FLOOR);
    return is_nan(gate) ? nan() : product;
}

void main() {
    uint row_vectors = CEIL_DIV(columns, 4u), at[VECTORS], valid[VECTORS];
    vec4 a[VECTORS], b[VECTORS];
    // All loads come first, so that they are in flight together.
    EACH(v, VECTORS) {
        uint item = (gl_WorkGroupID.x * VECTORS + v) * THREADS + gl_LocalInvocationIndex;
        uint row = GATED ? item / row_vectors : 0u, column = 4u * (item - row * row_vectors);
        at[v] = row * out_pitch + column;
        valid[v] = row < rows ? valid_items(column, columns, 4u) : 0u;
        a[v] = load_floats(A, DTYPE, row * a_pitch + column, valid[v]);
        b[v] = load_floats(B, DTYPE, row * b_pitch + column, valid[v]);
    }
    EACH(v, VECTORS) {
        EACH(i, 4u) a[v][i] = GATED ? silu_mul(a[v][i], b[v][i]) : add(a[v][i], b[v][i]);
        if (valid[v] > 0u) store_floats(OUT, DTYPE, at[v], a[v], valid[v]);
    }
}
