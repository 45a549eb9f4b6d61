#version 450
// paged_attention by the packed integer dot product.
#extension GL_EXT_integer_dot_product : require
#include "types.glsl"
#include "packed_dot.glsl"
#include "attention_dots.glsl"
