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
    text: A block is its f16 scale, then 16 bytes of codes as in q4_0.
    cases: ["quantize:iq4_nl:values:*", "dequantize:iq4_nl:codes:*"]
  iq4_nl.codes:
    text: The scale and the codes are those of quantize.table_search, with 7 steps to either side.
    differs: >-
      These are the bytes of llama-quantize. ggml's function quantize_row_iq4_nl_ref makes no search.
    cases: ["quantize:iq4_nl:ties:*", "quantize:iq4_nl:patterns:*"]
  iq4_nl.tail:
    text: Rows hold whole blocks. Other widths are refused.
    cases: ["*:iq4_nl:refused:ragged"]
  iq4_nl.value:
    text: A code decodes to its level times the scale. No level is 0.
    cases: ["dequantize:iq4_nl:codes:*", "dequantize:iq4_nl:scales:*"]
