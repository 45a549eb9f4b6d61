name: write_cache
title: Quantizes keys and values into slots of a paged cache
function: nn.write_cache

operands:
  cache: {shape: [P, G, S, C], dtype: uint8, aligned: true, fill: 0}
  k: {shape: [T, G, D], dtype: floats, strided: true, fill: 0}
  v: {shape: [T, G, D], dtype: k, strided: true, fill: 0}
  slots: {shape: [T], dtype: int32, fill: -1}
mutates: [cache]
requires:
  - {test: 32 <= D <= 256 and D % 16 == 0, otherwise: "a head has {D} elements; expected 32 to 256, in steps of 16"}
  - {test: C == 3 * D + 8 and S > 0 and S % 16 == 0, otherwise: "the cache is not one of new_cache for heads of {D}"}

rules:
  write_cache.layout:
    text: >-
      The cache has P pages of G heads, and a page has S slots. The `S * C` bytes of one head of one
      page hold five arrays, one after the other. The first two are the int8 arrays kh and kl, each
      of shape `[S, D]`. The third is the int8 array qv, of shape `[D, S]`. The last two are the f32
      arrays dk and dv, each of shape `[S]`.

      Token t goes to entry `slots[t] % S` of page `slots[t] // S`. A token whose slot is negative
      or past the cache is skipped. No other byte changes. Two tokens must not name the same slot.
    cases: ["nn:write_cache:*"]
  write_cache.codes:
    text: >-
      Each head of each token is quantized on its own. A key gets 16 bits for each element, and a
      value gets 8.
    steps:
      - >-
        With the amax of the head of k, set `dk = floored(amax / paged_attention.limit,
        paged_attention.factor_floor)`.
      - >-
        For each of its elements, set `c = rne(k * ((paged_attention.limit * 256) / amax))`, or
        `c = 0` if dk is 0. Then set `kh = (c + 128) >> 8` and `kl = c - 256 * kh`.
      - >-
        With the amax of the head of v, set `dv = floored(amax / paged_attention.limit,
        paged_attention.factor_floor)`.
      - >-
        For each of its elements, set `qv = rne(v * (paged_attention.limit / amax))`, or `qv = 0` if
        dv is 0.
    cases: ["nn:write_cache:tail:*", "nn:write_cache:extremes:*"]
  write_cache.non_finite:
    text: >-
      A head is not finite if it holds a NaN, or an element whose magnitude is
      `paged_attention.amax_ceiling` or more. If a token's head of k or its same head of v is not
      finite, then all of kh, kl and qv are 0 for that head, dk is 0 and dv is NaN.
    cases: ["nn:write_cache:extremes:*"]
