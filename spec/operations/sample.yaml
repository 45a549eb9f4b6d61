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
      Tokens are ranked by their logits, the largest first. +0 and -0 are equal, and of equal logits
      the lower id comes first. A row that holds a NaN or +inf, or nothing but -inf, gives -1.
      Otherwise, if `temperature < least_temperature`, the result is the first token in rank. At any
      other temperature, the next three rules apply in order.
    cases: ["nn:sample:extremes:*", "nn:sample:attributes:*", "nn:sample:known:*", "nn:sample:dtypes:*",
            "nn:sample:refused:*"]
  sample.weights:
    text: Each token gets an integer weight.
    steps:
      - Set `top = max(logits)`, over the row, and `c = log2_e / temperature`.
      - >-
        For each token, set `z = max((logits - top) * c, least_power)`. Its weight is
        `rne(exp2(z) * unit)`.
    cases: ["nn:sample:tail:*", "nn:sample:limit:*"]
  sample.filters:
    text: >-
      Two filters choose the tokens that may be drawn. Without `top_k`, the first keeps every token.
      Without `top_p`, the second takes `top_p = 1`.
    steps:
      - Keep the first `top_k` tokens in rank, and let W be the sum of their weights.
      - >-
        Set `P = rne(top_p * 2^share_bits)`. Keep the fewest of those tokens, in rank and at least
        one, whose weights add up to `(W * P) >> share_bits` or more. That product can exceed 64
        bits.
    differs: transformers keeps every token that ties with the last of the top k.
    cases: ["nn:sample:tail:*", "nn:sample:mixes:*"]
  sample.draw:
    text: >-
      The random number comes from the generator Philox4x32 of Salmon et al. (2011). Its words are
      unsigned and have 32 bits, and a negative seed or position is taken in two's complement.
    steps:
      - >-
        Set k0 to the low word of the row's seed, and k1 to its high word. Set c0 to the row's
        position, and c1, c2 and c3 to 0.
      - >-
        Set `p = c0 * philox_factor_0` and `q = c2 * philox_factor_1`, which have 64 bits. Replace
        c0, c1, c2 and c3, all at once, with `xor(xor(q >> 32, c1), k0)`, `q % 2^32`,
        `xor(xor(p >> 32, c3), k1)` and `p % 2^32`.
      - >-
        Set `k0 = (k0 + philox_step_0) % 2^32` and `k1 = (k1 + philox_step_1) % 2^32`. Steps 2 and 3
        are taken `philox_rounds` times in all.
      - >-
        Set `u = c1 * 2^32 + c0`. With W' the sum of the weights that both filters kept, set
        `r = (u * W') >> 64`.
      - >-
        Add up the weights of the kept tokens in the order of their ids. The result is the first
        token at which that sum exceeds r.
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
