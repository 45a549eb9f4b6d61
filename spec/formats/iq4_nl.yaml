name: iq4_nl
title: ggml's 4-bit blocks with unevenly spaced levels
home: ggml

blocks: {span: row, size: 32, tail: refused}

planes:
  blocks: {dtype: uint8, record: {elements: 32, bytes: 18}}
fields:
  scale:
    plane: blocks
    dtype: float16
    per: block
    pieces: [{byte: 0, count: 1, bits: 16}]
  code:
    plane: blocks
    dtype: uint8
    per: element
    pieces: [{byte: 2, count: 32, bits: 4, lanes: [0, 4], run: 16}]

decoder:
  levels: [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]
encoder: {family: table_search, steps: 7, floor_log2: -30}
fold: {table_scale: 1}

rules:
  iq4_nl.packing:
    text: >-
      A block is its f16 scale and then 16 bytes of codes. Byte j of those holds element j in its
      low nibble and element j + 16 in its high one.
    cases: ["quantize:iq4_nl:values:*", "dequantize:iq4_nl:codes:*"]
  iq4_nl.codes:
    text: This format has no sub-scales, so a block is its own one sub-block.
    steps:
      - Find the block's s by quantize.table_search, and store `scale = f16(s)`.
      - Store `code = nearest(reciprocal(s) * x)`. This uses s before it is rounded to f16.
    differs: >-
      These are the bytes of llama-quantize. ggml's function quantize_row_iq4_nl_ref makes no search.
    cases: ["quantize:iq4_nl:ties:*", "quantize:iq4_nl:patterns:*"]
  iq4_nl.tail:
    text: Rows hold whole blocks. Other widths are refused.
    cases: ["*:iq4_nl:refused:ragged"]
  iq4_nl.value:
    text: A code decodes to `table[code] * scale`. No level is 0.
    cases: ["dequantize:iq4_nl:codes:*", "dequantize:iq4_nl:scales:*"]
