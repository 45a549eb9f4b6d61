name: iq4_xs
title: The levels of iq4_nl, under 6-bit scales
home: ggml

blocks: {span: row, size: 256, sub_size: 32, tail: refused}

planes:
  blocks: {dtype: uint8, record: {elements: 256, bytes: 136}}
fields:
  scale:
    plane: blocks
    dtype: float16
    per: block
    pieces: [{byte: 0, count: 1, bits: 16}]
  sub_scale:
    plane: blocks
    dtype: uint8
    per: sub_block
    pieces:
      - {byte: 4, count: 8, bits: 4, lanes: [0, 4]}
      - {byte: 2, count: 8, bits: 2, lanes: [0, 2, 4, 6], shift: 4}
  code:
    plane: blocks
    dtype: uint8
    per: element
    pieces: [{byte: 8, count: 256, bits: 4, lanes: [0, 4], run: 16}]

decoder:
  levels: [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]
  sub_scale_offset: 32
encoder: {family: table_search, steps: 7, floor_log2: -30}
fold: {table_scale: 1}

rules:
  iq4_xs.packing:
    text: >-
      A block takes 136 bytes, of which the first two are its f16 scale.

      Each of the 8 sub-blocks has a 6-bit `sub_scale`. Bytes 2 and 3 are a little-endian word,
      whose bits 2i and 2i + 1 are the top two bits of `sub_scale[i]`. For j from 0 to 3, byte 4 + j
      has the low four bits of `sub_scale[2 * j]` in its low nibble, and those of
      `sub_scale[2 * j + 1]` in its high one.

      For i from 0 to 7 and j from 0 to 15, byte 8 + 16i + j has the code of element 32i + j in its
      low nibble, and that of element 32i + 16 + j in its high one.
    cases: ["quantize:iq4_xs:values:*", "dequantize:iq4_xs:codes:*"]
  iq4_xs.codes:
    text: The fields are made from the scales that a search finds.
    steps:
      - Find each sub-block's s by quantize.table_search.
      - >-
        Set `g = peak(s) / lowest_sub_scale`, over the block's sub-blocks, and store
        `scale = f16(g)`. If every s is 0, that is -0.
      - >-
        For each sub-block, set
        `n = rne(clamp(reciprocal(g) * s, lowest_sub_scale, highest_sub_scale))`, and store
        `sub_scale = n + sub_scale_offset`.
      - Store `code = nearest(reciprocal(g * n) * x)`. This uses g before it is rounded to f16.
    cases: ["quantize:iq4_xs:ties:*", "quantize:iq4_xs:patterns:*"]
  iq4_xs.tail:
    text: Rows hold whole blocks. Other widths are refused.
    cases: ["*:iq4_xs:refused:ragged"]
  iq4_xs.value:
    text: A code decodes to `table[code] * (scale * (sub_scale - 32))`. No level is 0.
    cases: ["dequantize:iq4_xs:codes:*", "dequantize:iq4_xs:scales:*"]
