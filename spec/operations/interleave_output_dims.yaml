name: interleave_output_dims
title: Two matrices with their columns alternating
function: cast.interleave_output_dims

operands:
  a:
    shape: [..., C]
    dtype: [float32, float16, bfloat16, float8_e4m3fn, float8_e5m2, float8_e8m0fnu,
            uint8, uint16, uint32, int8, int16, int32, bool]
    scalar: true
    fill: 0
  b: {shape: [..., C], dtype: a, scalar: true, fill: 0}
results:
  out: {shape: [..., 2 * C], dtype: a}

rules:
  interleave_output_dims.value:
    text: Column 2j is column j of a, and column 2j + 1 that of b. Bits are moved, never read.
    cases: ["cast:interleave_output_dims:values:*", "cast:interleave_output_dims:known:*"]
  interleave_output_dims.tail:
    text: k and m are free.
    differs: LMDeploy needs rows of whole 8 bytes, and at most 65,535 of them.
    cases: ["cast:interleave_output_dims:tail:*"]
