#version 450
// The float arithmetic that the other shaders rely on. `samebits_vulkan.self_check` knows what each
// result must be, in this order.
#include "types.glsl"

#define EACH_INPUT(DO) DO(0, OPERANDS)
#define EACH_OUTPUT(DO) DO(1, RESULTS)
#define ARGUMENTS uint count
#include "memory.glsl"
#include "floats.glsl"

layout(local_size_x = THREADS) in;

uint stored = 0u;

float operand(uint which) {
    return uintBitsToFloat(load_item(OPERANDS, 4u, which * count + gl_GlobalInvocationID.x));
}

void report(float result) {
    store_item(RESULTS, 4u, stored++ * count + gl_GlobalInvocationID.x, downcast(FLOAT32, result));
}

void main() {
    if (gl_GlobalInvocationID.x >= count) return;
    float a = operand(0u), b = operand(1u), c = operand(2u), d = operand(3u), e = operand(4u);
    report(a * b);
    report(a + b);
    report(c + d * e);
    report((a + b) - c);
    report(float(floatBitsToInt(c)));
    report(float(nearest_integer(d)));
    report(divide(d, e));
    report(square_root(abs(d)));
    report(round_to(FLOAT16, a));
    report(read_factor(a) * c + d);
}
