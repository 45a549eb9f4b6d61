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
  least_power: {value: -40, text: The least z.}
  polynomial_0: {f32: 0x3d61510b, text: "The polynomial's first coefficient, 0.05500893. Its last is 1."}
  polynomial_1: {f32: 0x3e780627, text: "Its second, 0.24221097."}
  polynomial_2: {f32: 0x3f317afd, text: "Its third, 0.69328293."}
  sum_unit: {log2: 16, text: The integer that stands for a p of 1.}
  weight_unit: {log2: 13, text: The integer that stands for a u of top.}
  least_decay: {value: -60, text: A smaller power of two between tiles is 0.}
  term_floor: {log2: -100, text: "A smaller factor of a tile, or final O, is +0."}
  max_keys: {value: 131072, text: The most keys of a sequence.}

limits:
  - {size: B, most: 8192, reason: the sum of the lengths must fit an int32}

rules:
  attention.sequences:
    text: >-
      The queries of B sequences lie end to end. A sequence's keys are at the positions from its
      start on, and its queries are at the last of those. A length or a start outside 0 to max_keys
      counts as 0. Rows of q past the last sequence give +0. Head h reads the keys' head h // (H / G).
    cases: ["nn:paged_attention:shape:*", "nn:paged_attention:heads:*",
            "nn:paged_attention:extremes:*lengths*"]
  attention.visible:
    text: >-
      A query sees the keys up to its own position and, with a window, only the last so many of
      those. No other key has any effect, whatever its bytes or its page number. A query that sees
      none gives NaN.
    cases: ["nn:paged_attention:shape:*", "nn:*attention:window:*"]
  attention.pages:
    text: >-
      Position j is in slot j % S of page page_table[b, j // S] or, with consecutive pages, of page
      page_table[b, 0] + j // S. A key past the table's width, or on a page that the cache lacks, is
      not read and counts as not finite.
    cases: ["nn:paged_attention:pages:*", "nn:paged_attention:extremes:*pages*"]
  attention.score:
    text: >-
      A head of q is quantized as a key is, to qh, ql and dq. The scale defaults to 1 / sqrt(f32(D)),
      and dq' = dq * (scale * log2_e), or 0 if that is below the factor floor. A score is
      s = (f32(qh . kh + ((qh . kl + ql . kh) >> 8)) * dk) * dq'.
    differs: Other libraries multiply floats on tensor cores, in an order that no vendor promises.
    cases: ["nn:paged_attention:shape:*", "nn:paged_attention:extremes:*values*"]
  attention.tile:
    text: >-
      Positions go in tiles of tile_keys, from position 0. Over a tile's visible keys, m = ceil(max s),
      z = max(s - m, least_power), n = rne(z) and p = polynomial(z - n) * 2^n. l is the integer sum of
      rne(p * sum_unit). With u = p * dv, top is the largest power of two that is at most max u, and
      pv = (the sum of rne(u / top * weight_unit) * v, plus 128) >> 8. If every u is 0, top and pv are.
    cases: ["nn:paged_attention:shape:*", "nn:paged_attention:long:*"]
  attention.order:
    text: >-
      The tiles with a visible key are added in order, from O = L = 0 and M = -inf. With M' = max(M, m),
      a = 2^(M - M') and b = 2^(m - M'), either of which is 0 below 2^least_decay,
      O = O * a + f32(pv) * F(top * 2^-5 * b) and L = L * a + f32(l) * b. F() makes +0 of anything below
      the term floor in magnitude. The result is F(O) * (sum_unit / L). So a query's result is the
      same alone, in any chunk, in any batch and with any page size.
    cases: ["nn:paged_attention:long:*", "nn:*attention:batch:*", "nn:paged_attention:extremes:*decay*"]
  attention.non_finite:
    text: A head of q that is not finite, or that sees a key whose dv is NaN, gives NaN throughout.
    cases: ["nn:paged_attention:extremes:*values*"]
