#version 450
// matmul in plain integer arithmetic, which needs no device feature.
#include "types.glsl"

int dot4(uint a, uint b, int sum) {
    UNROLL for (int bit = 0; bit < 32; bit += 8) {
        sum += bitfieldExtract(int(a), bit, 8) * bitfieldExtract(int(b), bit, 8);
    }
    return sum;
}

#include "matmul_dots.glsl"
