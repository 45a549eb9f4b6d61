#version 450
// The folded matmul in plain integer arithmetic, which needs no device feature.
#include "types.glsl"
#include "plain_dot.glsl"
#include "folded_dots.glsl"
