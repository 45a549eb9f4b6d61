name: interleave_output_dims
title: Two matrices with their columns alternating

buffers:
  a: {extent: "k x m elements of 1, 2 or 4 bytes", fill: 0}
  b: {extent: "the same as a", fill: 0}
  out: {extent: "k x 2m elements"}

rules:
  interleave_output_dims.value:
    text: Column 2j is column j of a, and column 2j + 1 that of b. Bits are moved, never read.
    cases: ["cast:interleave_output_dims:values:*", "cast:interleave_output_dims:known:*"]
  interleave_output_dims.tail:
    text: k and m are free.
    differs: LMDeploy needs rows of whole 8 bytes, and at most 65,535 of them.
    cases: ["cast:interleave_output_dims:tail:*"]
