name: normed_matmul
title: The residual add, a norm and a folded matmul in one call
inherits: folded_matmul

operands:
  w: {shape: [N, K], forms: [prepared], fill: 0}
  x: {shape: [..., K], dtype: floats, fill: 0}
  change: {shape: [..., K], dtype: x, fill: 0}
  weight: {shape: [K], dtype: x, fill: 0}
  bias: {shape: [N], dtype: floats, optional: true, fill: 0}
attributes:
  eps: {type: float, least: 0, most: 1}
results:
  sum: {shape: [..., K], dtype: x}
  out: {shape: [..., N], dtype: x}

rules:
  normed_matmul.value:
    text: >-
      The result `sum` is `add(x, change)`, and the result `out` is the `folded_matmul` of
      `rms_norm(sum, weight, eps)`. Each of the three operations rounds its result to the dtype of
      x. A backend that has those three needs no kernel for this one, which only saves a model two
      launches.
    cases: ["normed_matmul:*"]
