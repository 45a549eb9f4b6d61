name: sample
title: Draws a token from each row of logits
function: nn.sample

operands:
  logits: {shape: [..., V], dtype: floats, fill: -.inf}
  seeds: {shape: [...], dtype: int64, fill: 0}
  positions: {shape: [...], dtype: int32, fill: 0}
attributes:
  temperature: {type: float, least: 0, most: 1000000}
  top_k: {type: int, least: 1, optional: true}
  top_p: {type: float, least: 0, most: 1, optional: true}
requires:
  - {test: V > 0, otherwise: a row of logits is empty}
results:
  out: {shape: [...], dtype: int32}

constants:
  least_temperature: {log2: -20, text: A lower temperature counts as 0.}
  least_power: {value: -40, text: The least z that the exponential is taken of.}
  unit: {log2: 31, text: The weight of a row's largest logit.}
  share_bits: {value: 24, text: The bits that top_p is rounded to.}
  philox_rounds: {value: 10, text: The rounds of the generator.}
  philox_factor_0: {value: 0xd2511f53, text: It multiplies the counter's word 0.}
  philox_factor_1: {value: 0xcd9e8d57, text: It multiplies the counter's word 2.}
  philox_step_0: {value: 0x9e3779b9, text: It is added to the key's word 0 after each round.}
  philox_step_1: {value: 0xbb67ae85, text: It is added to the key's word 1 after each round.}

limits:
  - {size: V, most: 2**20, reason: no vocabulary is larger and kernels count on that}

rules:
  sample.order:
    text: >-
      Tokens rank by their logits, the largest first. The two zeros are equal, and ties go to the
      lowest id. At temperature 0 the result is the first in rank. A row with a NaN or +inf, or with
      nothing but -inf, gives -1.
    cases: ["nn:sample:extremes:*", "nn:sample:attributes:*", "nn:sample:known:*", "nn:sample:dtypes:*",
            "nn:sample:refused:*"]
  sample.weights:
    text: >-
      With top the largest logit and c = log2_e / temperature, a token's weight is the integer
      rne(exp2(max((logit - top) * c, least_power)) * unit).
    cases: ["nn:sample:tail:*", "nn:sample:limit:*"]
  sample.filters:
    text: >-
      top_k keeps the first so many tokens in rank. With W the sum of their weights and
      P = rne(top_p * 2^share_bits), top_p then keeps the fewest of them, in rank and one at least,
      whose weights add up to (W * P) >> share_bits or more.
    differs: transformers keeps every token that ties with the last of the top k.
    cases: ["nn:sample:tail:*", "nn:sample:mixes:*"]
  sample.draw:
    text: >-
      The generator is Philox4x32 of Salmon et al. (2011), whose key is the seed's low and high words,
      and whose counter is (position, 0, 0, 0). u has its word 0 as the low half and word 1 as the
      high half. With W the sum of the kept weights, r = (u * W) >> 64. The result is the first kept
      token, by id, at which their running sum exceeds r.
    cases: ["nn:sample:batch:*", "nn:sample:mixes:*"]

trials:
  sizes: {V: [1000, 4096, 50257, 262144]}
  attributes:
    temperature: [0.8, 0.0, 1.0e-07, 1.0e-06, 1000000.0]
    top_k: [40, 1, 2, 999, 1048576]
    top_p: [0.9, 0.0, 0.5, 1.0]
  mixes:
    - {V: 9000, top_k: 1048576, top_p: 1.0}
    - {V: 9000, top_k: 1048576, top_p: 0.7}
    - {V: 9000, top_k: 5000, top_p: 1.0, temperature: 100.0}
    - {V: 9000, temperature: 0.0}
    - {V: 300, top_k: 1048576, top_p: 0.3, temperature: 1000000.0}
  examples:
    # Philox gives 0x6627e8d5 and 0xe169c58d for zeros, which is 88% of the way through the ties.
    - sizes: {V: 5}
      arguments: {logits: [3, 3, -.inf, 3, 3], seeds: [0], positions: [0], temperature: 1.0, top_k: 3, top_p: 1.0}
      results: {out: [3]}
