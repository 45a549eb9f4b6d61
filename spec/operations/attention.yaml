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
      The result is that of write_cache and paged_attention, for sequences whose keys lie end to end
      too. A backend that has those two and page_keys needs nothing more.
    cases: ["nn:attention:*"]
