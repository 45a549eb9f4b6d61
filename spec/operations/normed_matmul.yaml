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
      sum is add(x, change), and out is the folded matmul of rms_norm(sum, weight, eps). Each of the
      three rounds to x's dtype. A backend that has them needs nothing more. One that does them in
      the kernel which folds x saves a model two launches.
    cases: ["normed_matmul:*"]
