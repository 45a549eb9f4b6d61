#version 450
// paged_attention by the packed integer dot product.
#extension GL_EXT_integer_dot_product : require
#include "types.glsl"

int dot4(uint a, uint b, int sum) { return sum + dotPacked4x8EXT(int(a), int(b)); }

#include "attention_dots.glsl"
