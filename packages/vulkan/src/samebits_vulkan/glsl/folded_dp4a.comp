#version 450
// The folded matmul by the packed integer dot product.
#extension GL_EXT_integer_dot_product : require
#extension GL_EXT_shader_explicit_arithmetic_types_int8 : require
#include "types.glsl"

int dot4(uint a, uint b, int sum) { return sum + dotPacked4x8EXT(int(a), int(b)); }

#define BYTE_VECTORS
#include "folded_dots.glsl"
