name: rotary
title: Turns pairs of each head's elements by their token's position
function: nn.rotary

operands:
  x: {shape: [..., H, D], dtype: floats, strided: true, fill: 0}
  positions: {shape: [...], dtype: int32, fill: 0}
  table: {shape: [P, R, 2], dtype: float32, fill: 0}
attributes:
  interleaved: {type: bool}
requires:
  - {test: 2 * R <= D, otherwise: "the table has {R} pairs, and a head of x only {D} elements"}
results:
  out: {shape: [..., H, D], dtype: x}

constants:
  factor_floor: {log2: -50, text: A smaller factor of a product reads as +0.}

rules:
  rotary.value:
    text: >-
      Each head has R pairs. Pair i is the head's elements i and `R + i` or, if `interleaved` is
      true, its elements `2 * i` and `2 * i + 1`. The elements from `2 * R` on are only read and
      written again, so that arithmetic.subnormals and arithmetic.nan apply to them.
    steps:
      - >-
        Let a and b be the pair. With p the token's position, set `c = table[p, i, 0]` and
        `s = table[p, i, 1]`.
      - Replace each v of those four with `floored(v, factor_floor)`.
      - The pair becomes `a * c - b * s` and `b * c + a * s`, each rounded to the dtype of x.
    differs: transformers rounds the table and each product to x's dtype.
    cases: ["nn:rotary:tail:*", "nn:rotary:attributes:*", "nn:rotary:known:*", "nn:rotary:mixes:*",
            "nn:rotary:dtypes:*", "nn:rotary:batch:*", "nn:rotary:refused:*"]
  rotary.range:
    text: >-
      A position that is below 0, or is P or more, reads nothing of the table. All the results of
      its token are NaN.
    cases: ["nn:rotary:extremes:*"]
  rotary.table:
    text: >-
      The table is an operand, so a kernel need not make it. sb.nn.rotary_table makes it on the host
      by these steps, which use no machine's own power, sine or cosine. Steps 1 to 3 are on real
      numbers, worked out to 50 decimal digits. Let `theta` be the base, and let `pi` be the number
      3.14159…
    steps:
      - Pair i has the frequency `f = theta^(-i / R)`.
      - >-
        Find the pair's `share` and the table's `gain` by rotary.scaling, and set
        `f' = f * (1 - share) + f / factor * share`. Without a scaling, `f' = f` and `gain = 1`.
      - Set `step = rne(f' * 2^64 / (2 * pi))`.
      - >-
        For the position p, set `phase = (p * step + 2^61) % 2^64`, `n = phase // 2^62` and
        `rest = phase % 2^62 - 2^61`. So n counts the nearest quarter turns.
      - >-
        From here on, every operation is in f64. Set `a = f64(rest) * f64(2 * pi / 2^64)` and
        `u = a * a`.
      - >-
        Let `factorial(j)` be the product of the integers from 1 to j. Start with `c = 0` and
        `s = 0`. For each j from 8 down to 0, set `c = c * u + f64((-1)^j / factorial(2 * j))` and
        `s = s * u + f64((-1)^j / factorial(2 * j + 1))`. Then set `s = a * s`.
      - >-
        For n from 0 to 3, the cosine and the sine are `(c, s)`, `(-s, c)`, `(-c, -s)` and
        `(s, -c)`. Multiply both by `f64(gain)`, round them to f32, and store them as
        `table[p, i, 0]` and `table[p, i, 1]`.
    differs: transformers multiplies position and frequency in f32, which is off by 0.004 at 100,000.
    cases: ["nn:rotary:table:*"]
  rotary.scaling:
    text: >-
      A config's rope_scaling gives each pair of rotary.table a `share`, and the whole table a
      `gain`. Let `scaling` be that mapping, and set `factor = scaling["factor"]` and
      `C = scaling["original_max_position_embeddings"]`. All of this is on real numbers, and ln is
      the natural logarithm. The type linear has `share = 1` and `gain = 1`.

      The type llama3 has `gain = 1`. Set `low = scaling["low_freq_factor"]`,
      `high = scaling["high_freq_factor"]` and `n = C * f / (2 * pi)`. The share is 1 if `n <= low`,
      and otherwise 0 if `n >= high`, and otherwise `(high - n) / (high - low)`.

      The type yarn takes these steps.
    steps:
      - >-
        Set `low = R * ln(C / (b * 2 * pi)) / ln(theta)` with `b = scaling["beta_fast"]`, which is
        32 by default. Find high in the same way with `b = scaling["beta_slow"]`, which is 1 by
        default.
      - >-
        Unless `scaling["truncate"]` is false, round low down and high up to integers. Then set
        `low = max(low, 0)` and `high = min(high, 2 * R - 1)`.
      - >-
        Pair i has `share = clamp((i - low) / (high - low), 0, 1)`. If `high - low` is 0, the
        divisor is 0.001 instead.
      - >-
        Let `g(v)` be `1 + v * ln(factor) / 10` if `factor > 1`, and otherwise 1. The gain is
        `scaling["attention_factor"]` if that is given. Otherwise it is
        `g(scaling["mscale"]) / g(scaling["mscale_all_dim"])` if both of those are given, and
        otherwise `g(1)`.
    cases: ["nn:rotary:table:*"]

trials:
  sizes: {H: [3, 8], D: [64, 128, 80], P: [50], R: [16, 32]}
  attributes: {interleaved: [false, true]}
  indices: {positions: P}
  mixes: [{D: 128, R: 64}, {D: 128, R: 64, interleaved: true}, {D: 7, R: 3, interleaved: true}]
  examples:
    - sizes: {H: 1, D: 3, P: 2, R: 1}
      arguments: {x: [2, 3, 5], positions: [1], table: [1, 0, 0, 1], interleaved: false}
      results: {out: [-3, 2, 5]}
