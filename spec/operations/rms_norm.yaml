name: rms_norm
title: Each row over its root mean square, times a weight
function: nn.rms_norm

operands:
  x: {shape: [..., K], dtype: floats, fill: 0}
  weight: {shape: [K], dtype: floats, fill: 0}
attributes:
  eps: {type: float, least: 0, most: 1}
results:
  out: {shape: [..., K], dtype: x}

constants:
  amax_floor: {log2: -40, text: A row with a smaller amax is scaled as if it had this one.}
  scaled_amax: {log2: 21, text: "Once a row is scaled, its amax is from this to twice this."}
  factor_floor: {log2: -50, text: A smaller factor of a result reads as +0.}

limits:
  - {size: K, most: 2**18, reason: its sum of squares could overflow 63 bits beyond that}

rules:
  rms_norm.sum:
    text: >-
      A row is scaled by a power of two, and its squares are added as integers, so the order of the
      sum does not matter.
    steps:
      - >-
        Let P be the largest power of two that is at most `max(amax, amax_floor)`, with the amax of
        the row.
      - Set `s = scaled_amax / P` and, for each element, `t = x * s`.
      - Set `S = sum(rne(t)^2)`, which needs 64 bits.
    differs: Other libraries add the squares as floats, in an order that varies with the kernel.
    cases: ["nn:rms_norm:tail:*", "nn:rms_norm:limit:*", "nn:rms_norm:known:*"]
  rms_norm.value:
    text: The result follows from S.
    steps:
      - Set `d = f32(S) / f32(K) + (eps * s) * s`.
      - Set `r = 1 / sqrt(d)`, or `r = 0` if d is 0.
      - >-
        An element's result is `floored(t * r, factor_floor) * floored(weight, factor_floor)`, with
        the weight of its column, rounded to the dtype of x.
    differs: transformers rounds the normalized row to x's dtype before it applies the weight.
    cases: ["nn:rms_norm:dtypes:*", "nn:rms_norm:attributes:*", "nn:rms_norm:extremes:*"]
  rms_norm.rows:
    text: >-
      The results of a row depend on no other row. If a row holds a NaN or an infinity, all its
      results are NaN. A K above the limit is refused.
    cases: ["nn:rms_norm:batch:*", "nn:rms_norm:extremes:*", "nn:rms_norm:refused:*"]

trials:
  sizes: {K: [72, 576, 2048, 4096, 5120, 8192, 8200, 16384, 16392]}
  attributes: {eps: [1.0e-06, 0.0, 1.0e-37, 1.0e-40, 1.0]}
  examples:
    - sizes: {K: 4}
      arguments: {x: [3, -1, 2, -1], weight: [1, 2, 0.5, -4], eps: 0.25}
      results: {out: [1.5, -1, 0.5, 2]}
