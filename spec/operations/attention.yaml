name: attention
title: Causal attention over keys and values that are floats
function: nn.attention
inherits: paged_attention

operands:
  q: {shape: [T, H, D], dtype: floats, strided: true, fill: 0}
  k: {shape: [N, G, D], dtype: floats, strided: true, fill: 0}
  v: {shape: [N, G, D], dtype: k, strided: true, fill: 0}
  q_lengths: {shape: [B], dtype: int32, optional: true, fill: 0}
  k_lengths: {shape: [B], dtype: int32, optional: true, fill: 0}
  starts: {shape: [B], dtype: int32, optional: true, fill: 0}
attributes:
  scale: {type: float, least: 0, most: 1024, optional: true}
  window: {type: int, least: 1, optional: true}
  start: {type: int, least: 0}
requires:
  - {test: 32 <= D <= 256 and D % 16 == 0, otherwise: "a head has {D} elements; expected 32 to 256, in steps of 16"}
  - {test: G > 0 and H % G == 0, otherwise: "q has {H} heads; expected a multiple of the {G} of k"}
  - {test: N < 2**29, otherwise: "k has {N} tokens; expected fewer than 2^29"}
results:
  out: {shape: [T, H, D], dtype: q}

rules:
  attention.floats:
    text: >-
      The keys and values of the sequences lie end to end in k and v, as the queries do in q. The
      result is that of these steps, with pages of any size. So a backend that has the three
      operations needs no kernel for this one.
    steps:
      - Give the keys their slots in an empty cache with `page_keys`.
      - Put k and v into those slots with `write_cache`.
      - >-
        Run `paged_attention` on q with consecutive pages. It takes the first pages, the two counts
        and the offsets from step 1 as its page table, its two lengths and its starts.
    cases: ["nn:attention:*"]
