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
      A token is one row of x, and each token is folded on its own. Its blocks get integer
      multipliers m under one float step Dx, so that an element is about `qx * m * Dx`. The results
      `codes`, `multipliers` and `steps` hold qx, m and Dx. This rule and the next two give the
      steps in order. A block's height h bounds the mean magnitude of its codes.
    steps:
      - >-
        Convert the token to f32 as arithmetic.subnormals says. Pad it with zeros to whole blocks of
        `block_elems` elements, and to one block if it is empty.
      - >-
        Let a be the amax of each block, and set `top = max(a)` over the token's blocks. If
        fold_activations.special_tokens applies, the token is done.
      - >-
        For each block, set `total = sum(trunc(|x| * (limit / max(a, block_floor))))`, which is a
        sum of integers.
      - Set `h = clamp(total // block_elems + height_margin, least_height, limit)`.
    cases: ["fold_activations:*:tail:*", "fold_activations:*:outliers:*"]
  fold_activations.multipliers:
    text: >-
      The multipliers share out a budget among the token's blocks, in proportion to their amax. They
      are odd, so that each has an inverse modulo 2^32. Only the first step has floats.
    steps:
      - For each block, set `t = trunc(a * (ticks / top)) + 1`.
      - Set `T = sum(t * h)` and `H = sum(h)`, over the token's blocks.
      - Set `B = max(budget - 2 * H, (budget - H) >> 1)`.
      - For each block, set `m = ceil_div(t * B, T) | 1`.
    cases: ["fold_activations:*:tail:*", "fold_activations:*:flat:*"]
  fold_activations.codes:
    text: The step and the codes follow from the multipliers.
    steps:
      - >-
        Set `Dx = top * (f32(T) / (ticks * f32(limit * B)))`. The product `limit * B` is one of
        integers. If `Dx >= step_ceiling`, fold_activations.special_tokens applies.
      - >-
        For each element, set `qx = rne(x * (1 / (Dx * f32(m))))`, with the m of its block. Its
        magnitude never exceeds `limit`, so it needs no clamp. The padding has codes of 0.
    cases: ["fold_activations:*:tail:*", "fold_activations:*:known:*"]
  fold_activations.special_tokens:
    text: >-
      A token that holds a NaN or an infinity, or that would have `Dx >= step_ceiling`, has
      `Dx = NaN`. Any other token with `top < amax_floor` has `Dx = 0`, and so has an empty one. In
      both cases, all of the token's codes are 0 and all of its multipliers are 1.
    cases: ["fold_activations:*:extremes:*"]
