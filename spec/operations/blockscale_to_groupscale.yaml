name: blockscale_to_groupscale
title: One scale per block to one per column

buffers:
  scales: {extent: "R x C f32, f16 or bf16 elements", fill: 0}
  out: {extent: "R x C * block_size f16 or bf16 elements"}

rules:
  blockscale_to_groupscale.value:
    text: >-
      Each scale is rounded to the output dtype and repeated block_size times. Nothing is trimmed.
      Subnormal f32 and bf16 scales give zero, and NaN has one pattern, as everywhere here.
    differs: LMDeploy leaves subnormal and NaN scales to the device's conversion.
    cases: ["cast:blockscale_to_groupscale:values:*", "cast:blockscale_to_groupscale:known:*"]
