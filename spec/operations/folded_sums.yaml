name: folded_sums
title: The int32 sums of a folded matmul, for ranks that split K
inherits: folded_matmul

operands:
  w: {shape: [N, K], forms: [prepared], fill: 0}
  x: {shape: [..., K], dtype: floats, forms: [array, planes], fill: 0}
results:
  out: {shape: [..., N], dtype: int32}

rules:
  folded_sums.value:
    text: >-
      The result is the S of folded_matmul.sum, which is 0 for a special row or a special token.
      Ranks that split K at whole blocks of x must fold with the A of the whole row, and with the
      top, T and H of the whole token. Their sums then add up to the sum of one rank that has all of
      K.
    cases: ["folded_sums:*"]
