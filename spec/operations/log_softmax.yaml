name: log_softmax
title: Log-probabilities, from logits
function: nn.log_softmax

operands:
  x: {shape: [..., V], dtype: floats, fill: -.inf}
results:
  out: {shape: [..., V], dtype: float32}

constants:
  least_power: {value: -60, text: The least z that the exponential is taken of.}
  unit: {log2: 40, text: The integer that stands for a row's largest element.}

limits:
  - {size: V, most: 2**20, reason: its sum could overflow 63 bits beyond that}

rules:
  log_softmax.sum:
    text: The exponentials of a row are added as integers, so the order of the sum does not matter.
    steps:
      - Set `top = max(x)`, over the row.
      - For each element, set `d = x - top` and `z = max(d * log2_e, least_power)`.
      - Set `S = sum(rne(exp2(z) * unit))`, which needs 64 bits.
    differs: Other libraries add floats, in an order that varies with the kernel.
    cases: ["nn:log_softmax:tail:*", "nn:log_softmax:limit:*", "nn:log_softmax:batch:*"]
  log_softmax.value:
    text: >-
      An element's result is `floored(d - log(f32(S) / unit), 2^-126)`, so a zero or a subnormal
      gives +0. An element of -inf gives -inf. If a row holds a NaN or +inf, or nothing but -inf,
      all its results are NaN.
    cases: ["nn:log_softmax:extremes:*", "nn:log_softmax:known:*", "nn:log_softmax:dtypes:*",
            "nn:log_softmax:refused:*"]

trials:
  sizes: {V: [1000, 4096, 8200, 49152, 50257, 262144]}
  examples:
    - sizes: {V: 3}
      arguments: {x: [7, -93, -.inf]}
      results: {out: [0, -100, -.inf]}
