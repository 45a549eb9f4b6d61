name: blockscale_to_groupscale
title: One scale per block to one per column
function: cast.blockscale_to_groupscale

operands:
  scales: {shape: [..., C], dtype: floats, scalar: true, fill: 0}
attributes:
  dtype: {type: dtype, choices: [float16, bfloat16]}
  block_size: {type: int, least: 1}
results:
  out: {shape: [..., C * block_size], dtype: dtype}

rules:
  blockscale_to_groupscale.value:
    text: >-
      Each scale is rounded to the output dtype and repeated `block_size` times, and nothing is
      trimmed. The rules arithmetic.subnormals and arithmetic.nan apply.
    differs: LMDeploy leaves subnormal and NaN scales to the device's conversion.
    cases: ["cast:blockscale_to_groupscale:values:*", "cast:blockscale_to_groupscale:known:*"]
