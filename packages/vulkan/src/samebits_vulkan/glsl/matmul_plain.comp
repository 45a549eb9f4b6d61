#version 450
// matmul in plain integer arithmetic, which needs no device feature.
#include "types.glsl"
#include "plain_dot.glsl"
#include "matmul_dots.glsl"
