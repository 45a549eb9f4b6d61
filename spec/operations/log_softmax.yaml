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
    text: >-
      With top the row's largest element, d = x - top and z = max(d * log2_e, least_power). S is the
      integer sum of rne(exp2(z) * unit) over the row, so its order does not matter.
    differs: Other libraries add floats, in an order that varies with the kernel.
    cases: ["nn:log_softmax:tail:*", "nn:log_softmax:limit:*", "nn:log_softmax:batch:*"]
  log_softmax.value:
    text: >-
      The result is d - log(f32(S) / unit), and +0 where that is zero or subnormal. An element of
      -inf gives -inf. A row with a NaN or +inf, or with nothing but -inf, is NaN throughout.
    cases: ["nn:log_softmax:extremes:*", "nn:log_softmax:known:*", "nn:log_softmax:dtypes:*",
            "nn:log_softmax:refused:*"]

trials:
  sizes: {V: [1000, 4096, 8200, 49152, 50257, 262144]}
  examples:
    - sizes: {V: 3}
      arguments: {x: [7, -93, -.inf]}
      results: {out: [0, -100, -.inf]}
