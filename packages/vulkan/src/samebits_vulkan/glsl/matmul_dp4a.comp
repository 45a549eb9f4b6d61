#version 450
// matmul by the packed integer dot product.
#extension GL_EXT_integer_dot_product : require
#include "types.glsl"
#include "packed_dot.glsl"
#include "matmul_dots.glsl"
