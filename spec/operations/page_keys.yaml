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
      These steps give the results `q_counts`, `k_counts` and `offsets`, which have one entry for
      each sequence b.
    steps:
      - >-
        If only one of `q_lengths` and `k_lengths` is given, it stands for both. If neither is,
        there is one sequence, whose lengths are `queries` and `keys`.
      - >-
        A length that is negative or above `paged_attention.max_keys` counts as 0. The lengths are
        then `q_counts` and `k_counts`.
      - >-
        Let n be the sum of `k_counts` over the sequences before b, as step 2 left them. If
        `n + k_counts[b] > keys`, set `k_counts[b]` to 0.
      - >-
        Set `offsets[b]` to `(start + starts[b]) % paged_attention.tile_keys`, where a missing
        `starts` counts as 0. Only that place within a tile has an effect on attention.
    cases: ["nn:attention:shape:*", "nn:attention:extremes:*"]
  page_keys.slots:
    text: >-
      With the n of attention.lengths, `first_pages[b]` is
      `n // page_size + 2 * b - offsets[b] // page_size`. For each i below `k_counts[b]`,
      `slots[n + i]` is `first_pages[b] * page_size + offsets[b] + i`. A key that belongs to no
      sequence has the slot -1.
    cases: ["nn:attention:shape:*"]
