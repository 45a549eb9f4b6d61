name: gated_matmul
title: silu_mul and a folded matmul in one call
inherits: folded_matmul

operands:
  w: {shape: [N, K], forms: [prepared], fill: 0}
  x: {shape: [..., K], dtype: floats, strided: true, fill: 0}
  up: {shape: [..., K], dtype: x, strided: true, fill: 0}
  bias: {shape: [N], dtype: floats, optional: true, fill: 0}
results:
  out: {shape: [..., N], dtype: x}

rules:
  gated_matmul.value:
    text: >-
      The result is the folded matmul of silu_mul(x, up). Both round to x's dtype. A backend that has
      them needs nothing more. One that gates x as it folds it never stores the gated floats.
    cases: ["gated_matmul:*"]
