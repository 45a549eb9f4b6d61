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
      The S * C bytes of one head of one page are five arrays: the int8 kh and kl, each as [S, D], the
      int8 values as [D, S], and the f32 dk and dv, each as [S]. Slot page * S + i is their entry i. A
      slot outside the cache is skipped. No other byte changes. Two tokens must not name one slot.
    cases: ["nn:write_cache:*"]
  write_cache.codes:
    text: >-
      With paged_attention's constants, a head of k with the largest magnitude amax has dk = amax / limit,
      c = rne(k * ((limit * 256) / amax)), kh = (c + 128) >> 8 and kl = c - 256 * kh. A head of v has
      dv = amax / limit and the codes rne(v * (limit / amax)). A dk or dv below the factor floor is 0,
      and so are its codes.
    cases: ["nn:write_cache:tail:*", "nn:write_cache:extremes:*"]
  write_cache.non_finite:
    text: >-
      If a head of k or of v holds a NaN, or an element at or above the amax ceiling, then the codes of
      both are 0, dk is 0 and dv is NaN.
    cases: ["nn:write_cache:extremes:*"]
