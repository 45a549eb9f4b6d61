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
      The result is the S of folded_matmul.sum, which is 0 in a row of fold.special_rows. Ranks that
      split K at whole blocks fold with the whole row's A, and with the whole token's top, T and H.
      Their sums then add up to one rank's.
    cases: ["folded_sums:*"]
