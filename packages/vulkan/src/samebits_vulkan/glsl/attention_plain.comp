#version 450
// paged_attention in plain integer arithmetic, which needs no device feature.
#include "types.glsl"
#include "plain_dot.glsl"
#include "attention_dots.glsl"
