#version 450
// The folded matmul by the packed integer dot product.
#extension GL_EXT_integer_dot_product : require
#extension GL_EXT_shader_explicit_arithmetic_types_int8 : require
#include "types.glsl"
#include "packed_dot.glsl"
#define BYTE_VECTORS
#include "folded_dots.glsl"
