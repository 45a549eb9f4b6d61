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
      The result is the `folded_matmul` of `silu_mul(x, up)`. Each of the two operations rounds its
      result to the dtype of x. A backend that has those two needs no kernel for this one, which
      only saves storing the gated floats.
    cases: ["gated_matmul:*"]
