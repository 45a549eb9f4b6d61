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
    text: >-
      Column `2 * j` of the result is column j of a, and column `2 * j + 1` is column j of b. The
      bits are copied as they are, subnormals and NaN payloads included.
    cases: ["cast:interleave_output_dims:values:*", "cast:interleave_output_dims:known:*"]
  interleave_output_dims.tail:
    text: There may be any number of rows and of columns.
    differs: LMDeploy needs rows of whole 8 bytes, and at most 65,535 of them.
    cases: ["cast:interleave_output_dims:tail:*"]
