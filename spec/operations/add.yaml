name: add
title: The sum of two arrays, as for a residual
function: nn.add

operands:
  a: {shape: [..., K], dtype: floats, fill: 0}
  b: {shape: [..., K], dtype: a, fill: 0}
results:
  out: {shape: [..., K], dtype: a}

rules:
  add.value:
    text: The result is `a + b`, added in f32 and rounded once to the dtype of a.
    cases: ["nn:add:*"]

trials:
  sizes: {K: [72, 4096]}
  examples:
    - sizes: {K: 3}
      arguments: {a: [1, 16777216, -2], b: [0.5, 1, 2]}
      results: {out: [1.5, 16777216, 0]}
