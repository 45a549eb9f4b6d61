name: q3_k
title: ggml's 3-bit K-quant
home: ggml

blocks: {span: row, size: 256, sub_size: 16, tail: refused}

planes:
  blocks: {dtype: uint8, record: {elements: 256, bytes: 110}}
fields:
  code:
    plane: blocks
    dtype: uint8
    per: element
    pieces:
      - {byte: 32, count: 256, bits: 2, lanes: [0, 2, 4, 6], run: 32}
      - {byte: 0, count: 256, bits: 1, lanes: [0, 1, 2, 3, 4, 5, 6, 7], run: 32, shift: 2}
  sub_scale:
    plane: blocks
    dtype: uint8
    per: sub_block
    pieces:
      - {byte: 96, count: 16, bits: 4, lanes: [0, 4], run: 8}
      - {byte: 104, count: 16, bits: 2, lanes: [0, 2, 4, 6], run: 4, shift: 4}
  scale:
    plane: blocks
    dtype: float16
    per: block
    pieces: [{byte: 108, count: 1, bits: 16}]

decoder: {offset: 4, sub_scale_offset: 32}
encoder: {family: code_search, rounds: 5, floor_log2: -30}
fold: {}

rules:
  q3_k.packing:
    text: >-
      A block takes 110 bytes, of which the last two are its f16 scale.

      For j from 0 to 31, bit i of byte j is the top bit of the code of element 32i + j. For h from
      0 to 1 and i from 0 to 3, bits 2i and 2i + 1 of byte 32 + 32h + j are the low two bits of the
      code of element 128h + 32i + j.

      Each of the 16 sub-blocks has a 6-bit `sub_scale`. For j from 0 to 7, byte 96 + j has the low
      four bits of `sub_scale[j]` in its low nibble, and those of `sub_scale[8 + j]` in its high
      one. For i and j from 0 to 3, bits 2i and 2i + 1 of byte 104 + j are the top two bits of
      `sub_scale[4 * i + j]`.
    cases: ["quantize:q3_k:values:*", "dequantize:q3_k:codes:*"]
  q3_k.codes:
    text: All the fields come from quantize.code_search and quantize.peak_scales.
    cases: ["quantize:q3_k:ties:*", "quantize:q3_k:patterns:*"]
  q3_k.tail:
    text: Rows hold whole blocks. Other widths are refused.
    cases: ["*:q3_k:refused:ragged"]
  q3_k.value:
    text: A code decodes to `(code - 4) * (scale * (sub_scale - 32))`.
    cases: ["dequantize:q3_k:codes:*", "dequantize:q3_k:scales:*"]
