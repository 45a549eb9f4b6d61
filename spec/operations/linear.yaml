name: linear
title: x @ weight.T on floats, for thin weights such as adapters
function: nn.linear

operands:
  x: {shape: [..., K], dtype: floats, fill: 0}
  weight: {shape: [N, K], dtype: floats, fill: 0}
results:
  out: {shape: [..., N], dtype: x}

constants:
  lanes: {value: 32, text: How many partial sums a result has.}
  factor_floor: {log2: -50, text: A smaller factor of a product reads as +0.}

limits:
  - {size: K, most: 2**20, reason: a software driver ends a loop after 65535 turns}

rules:
  linear.order:
    text: Each result is the product of one row of x and one row of the weight, added in this order.
    steps:
      - >-
        For each column k, set
        `p[k] = floored(x[k], factor_floor) * floored(weight[k], factor_floor)`.
      - >-
        There are `lanes` partial sums. Partial sum j starts at +0, and adds `p[j]`, `p[j + lanes]`,
        `p[j + 2 * lanes]` and so on, in that order.
      - >-
        While there are n partial sums and `n > 1`, add partial sum `j + n // 2` to partial sum j
        for each `j < n // 2`, and keep only that first half.
      - Round the one sum that is left to the dtype of x.
    differs: Other libraries use tensor cores, which add floats in an order that no vendor promises.
    cases: ["nn:linear:*"]

trials:
  sizes: {K: [72, 16, 64, 576, 4096], N: [19, 16, 64]}
  mixes: [{K: 16, N: 1100}, {K: 1100, N: 16}]
  examples:
    - sizes: {K: 3, N: 2}
      arguments: {x: [16777216, 1, -16777216], weight: [1, 1, 1, 0, 2, 0]}
      results: {out: [1, 2]}
