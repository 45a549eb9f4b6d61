name: paged_attention
title: Causal attention over a paged cache
function: nn.paged_attention

operands:
  q: {shape: [T, H, D], dtype: floats, strided: true, fill: 0}
  cache: {shape: [P, G, S, C], dtype: uint8, aligned: true, fill: 0}
  page_table: {shape: [B, W], dtype: int32, fill: -1}
  q_lengths: {shape: [B], dtype: int32, fill: 0}
  k_lengths: {shape: [B], dtype: int32, fill: 0}
  starts: {shape: [B], dtype: int32, optional: true, fill: 0}
attributes:
  scale: {type: float, least: 0, most: 1024, optional: true}
  window: {type: int, least: 1, optional: true}
  consecutive: {type: bool}
requires:
  - {test: 32 <= D <= 256 and D % 16 == 0, otherwise: "a head has {D} elements; expected 32 to 256, in steps of 16"}
  - {test: C == 3 * D + 8 and S > 0 and S % 16 == 0, otherwise: "the cache is not one of new_cache for heads of {D}"}
  - {test: G > 0 and H % G == 0, otherwise: "q has {H} heads; expected a multiple of the {G} of the keys"}
  - {test: W == 1 or not consecutive, otherwise: "page_table has {W} columns; consecutive pages need one"}
results:
  out: {shape: [T, H, D], dtype: q}

constants:
  limit: {value: 127, text: "The largest magnitude of a value's code, and of the high byte of any other."}
  factor_floor: {log2: -50, text: "A smaller dk, dv or dq' reads as zero."}
  amax_ceiling: {log2: 40, text: A head with an element this large counts as not finite.}
  tile_keys: {value: 128, text: The positions of a tile.}
  least_power: {value: -40, text: The least z that the exponential is taken of.}
  polynomial_0: {f32: 0x3d61510b, text: "The coefficient of f^3 in a tile's exponential."}
  polynomial_1: {f32: 0x3e780627, text: "The coefficient of f^2 in it."}
  polynomial_2: {f32: 0x3f317afd, text: "The coefficient of f in it."}
  sum_unit: {log2: 16, text: The integer that stands for a p of 1.}
  weight_unit: {log2: 13, text: The integer that stands for a u of top.}
  least_decay: {value: -60, text: A power of two between tiles is 0 if its exponent is lower.}
  term_floor: {log2: -100, text: "A smaller factor of a tile, or final O, is +0."}
  max_keys: {value: 131072, text: The most keys of a sequence.}

limits:
  - {size: B, most: 8192, reason: the sum of the lengths must fit an int32}

rules:
  attention.sequences:
    text: >-
      The queries of the B sequences lie end to end in q, and sequence b has `q_lengths[b]` of them.
      Its `k_lengths[b]` keys are at the positions from `starts[b]` on, or from 0 without `starts`.
      Its query i is at the position `starts[b] + k_lengths[b] - q_lengths[b] + i`.

      A length or a start that is negative or above `max_keys` counts as 0. Queries that would lie
      past the end of q are left out, and rows of q past the last sequence give +0. Head h of q
      reads head `h // (H // G)` of the cache.
    cases: ["nn:paged_attention:shape:*", "nn:paged_attention:heads:*",
            "nn:paged_attention:extremes:*lengths*"]
  attention.visible:
    text: >-
      A query at position p sees those keys of its sequence whose position j has `j <= p` and, if
      there is a `window`, also `j > p - window`. No other key has any effect, whatever its bytes or
      its page number. A query that sees no key gives NaN.
    cases: ["nn:paged_attention:shape:*", "nn:*attention:window:*"]
  attention.pages:
    text: >-
      The key at position j of sequence b is entry `j % S` of page `page_table[b, j // S]`. If
      `consecutive` is true, the page is `page_table[b, 0] + j // S` instead. The entry holds the
      kh, kl, qv, dk and dv of write_cache.layout. A key past the width of the table, or on a page
      that the cache lacks, is not read, and counts as having `dv = NaN`.
    cases: ["nn:paged_attention:pages:*", "nn:paged_attention:extremes:*pages*"]
  attention.score:
    text: Each head of each query has a score s for each key that it sees.
    steps:
      - >-
        Quantize the head of q as steps 1 and 2 of write_cache.codes quantize a key. Call the
        results qh, ql and dq.
      - >-
        If no `scale` is given, set `scale = 1 / sqrt(f32(D))`. Set
        `dq' = floored(dq * (scale * log2_e), factor_floor)`.
      - Set `s = (f32(dot(qh, kh) + ((dot(qh, kl) + dot(ql, kh)) >> 8)) * dk) * dq'`.
    differs: Other libraries multiply floats on tensor cores, in an order that no vendor promises.
    cases: ["nn:paged_attention:shape:*", "nn:paged_attention:extremes:*values*"]
  attention.tile:
    text: >-
      Positions are grouped into tiles of `tile_keys`, counted from position 0. These steps are
      taken for each tile in which the query sees a key, and they use only the keys that it sees.
    steps:
      - Set `m = ceil(max(s))`.
      - >-
        For each key, set `z = max(s - m, least_power)`, `n = rne(z)` and `f = z - n`. Then set `p =
        (((polynomial_0 * f + polynomial_1) * f + polynomial_2) * f + 1) * 2^n`.
      - Set `l = sum(rne(p * sum_unit))`, which is a sum of integers.
      - >-
        For each key, set `u = p * dv`. If every u is 0, set `top = 0` and every `pv = 0`, and the
        tile is done. Otherwise let top be the largest power of two that is at most `max(u)`.
      - >-
        For each of the D elements of the head, set
        `pv = (sum(rne(u / top * weight_unit) * qv) + 128) >> 8`, which is a sum of integers over
        the keys.
    cases: ["nn:paged_attention:shape:*", "nn:paged_attention:long:*"]
  attention.order:
    text: >-
      The tiles are added in the order of their positions. So a query's result is the same alone, in
      any chunk, in any batch and with any page size.
    steps:
      - >-
        Start with `L = 0`, `M = -inf`, and `O = 0` for each of the D elements. Take steps 2 and 3
        for each tile in which the query sees a key.
      - >-
        Set `M' = max(M, m)`, `a = 2^(M - M')` and `b = 2^(m - M')`. Either power is 0 instead if
        its exponent is below `least_decay`.
      - >-
        Set `O = O * a + f32(pv) * floored(top * (256 / weight_unit) * b, term_floor)`, `L = L * a +
        f32(l) * b` and `M = M'`.
      - The result is `floored(O, term_floor) * (sum_unit / L)`, rounded to the dtype of q.
    cases: ["nn:paged_attention:long:*", "nn:*attention:batch:*", "nn:paged_attention:extremes:*decay*"]
  attention.non_finite:
    text: >-
      All the results of a head of q are NaN if it holds a NaN or an element whose magnitude is
      `amax_ceiling` or more, or if it sees a key whose dv is NaN.
    cases: ["nn:paged_attention:extremes:*values*"]
