name: fold_activations
title: x as int8 codes, an odd multiplier for each block, and a step for each token
function: fold_activations
inherits: folded_matmul

operands:
  x: {shape: [..., K], dtype: floats, fill: 0}
results:
  codes: {shape: [..., "(ceil_div(K, block_elems) or 1) * block_elems"], dtype: int8}
  multipliers: {shape: [..., "ceil_div(K, block_elems) or 1"], dtype: int32}
  steps: {shape: [...], dtype: float32}

rules:
  fold_activations.heights:
    text: >-
      A token is padded with zeros to whole blocks, and to one at least. A block has the amax a, and
      with a' = max(a, the block floor), its height is
      h = clamp((sum of trunc(|x| * (limit / a')) >> 7) + height_margin, least_height, limit).
      That bounds the mean magnitude of its codes.
    cases: ["fold_activations:*:tail:*", "fold_activations:*:outliers:*"]
  fold_activations.multipliers:
    text: >-
      With top the largest a of the token, t = trunc(a * (ticks / top)) + 1. Over the token's blocks,
      T is the sum of t * h, and H the sum of h. B = max(budget - 2H, (budget - H) >> 1). A block's
      multiplier is the odd integer m = ceil(t * B / T) | 1, so that it has an inverse modulo 2^32.
    cases: ["fold_activations:*:tail:*", "fold_activations:*:flat:*"]
  fold_activations.codes:
    text: >-
      The token's step is Dx = top * (f32(T) / (ticks * f32(limit * B))), and an element's code is
      qx = rne(x * (1 / (Dx * f32(m)))), which is within the limit.
    cases: ["fold_activations:*:tail:*", "fold_activations:*:known:*"]
  fold_activations.special_tokens:
    text: >-
      A token whose top is below the amax floor has Dx = 0. One that holds a NaN or an infinity, or
      whose Dx would reach the step ceiling, has Dx = NaN. Both have codes of 0 and multipliers of 1.
    cases: ["fold_activations:*:extremes:*"]
