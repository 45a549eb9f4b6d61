name: page_keys
title: Gives the float keys of an attention consecutive pages of a cache

operands:
  q_lengths: {shape: [B], dtype: int32, optional: true, fill: 0}
  k_lengths: {shape: [B], dtype: int32, optional: true, fill: 0}
  starts: {shape: [B], dtype: int32, optional: true, fill: 0}
attributes:
  sequences: {type: int, least: 0}
  queries: {type: int, least: 0}
  keys: {type: int, least: 0}
  start: {type: int, least: 0, most: 127}
  page_size: {type: int, least: 16}
results:
  slots: {shape: [keys], dtype: int32}
  first_pages: {shape: [sequences, 1], dtype: int32}
  q_counts: {shape: [sequences], dtype: int32}
  k_counts: {shape: [sequences], dtype: int32}
  offsets: {shape: [sequences], dtype: int32}

rules:
  attention.lengths:
    text: >-
      Without lengths, there is one sequence of all the queries and keys. One of the two lengths stands
      for both if the other is left out. A length outside 0 to max_keys counts as 0. A sequence whose
      keys run past the last key has none. These are q_counts and k_counts. Only the tile's offset
      matters of a start, so an offset is (start + starts[b]) modulo tile_keys, from 0 up.
    cases: ["nn:attention:shape:*", "nn:attention:extremes:*"]
  page_keys.slots:
    text: >-
      With n the keys before sequence b, its first_pages is n // page_size + 2 * b - offset // page_size,
      and its key i has the slot first_pages * page_size + offset + i. A key of no sequence has the slot -1.
    cases: ["nn:attention:shape:*"]
