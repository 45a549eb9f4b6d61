name: q2_k
title: ggml's 2-bit K-quant
home: ggml

blocks: {span: row, size: 256, sub_size: 16, tail: refused}

planes:
  blocks: {dtype: uint8, record: {elements: 256, bytes: 84}}
fields:
  sub_scale:
    plane: blocks
    dtype: uint8
    per: sub_block
    pieces: [{byte: 0, count: 16, bits: 4}]
  sub_minimum:
    plane: blocks
    dtype: uint8
    per: sub_block
    pieces: [{byte: 0, count: 16, bits: 4, lanes: [4]}]
  code:
    plane: blocks
    dtype: uint8
    per: element
    pieces: [{byte: 16, count: 256, bits: 2, lanes: [0, 2, 4, 6], run: 32}]
  scale:
    plane: blocks
    dtype: float16
    per: block
    pieces: [{byte: 80, count: 1, bits: 16}]
  minimum:
    plane: blocks
    dtype: float16
    per: block
    pieces: [{byte: 82, count: 1, bits: 16}]

encoder: {family: range_search, first_tenth: -5, last_tenth: 10, error: absolute}
fold: {}

rules:
  q2_k.packing:
    text: >-
      A block takes 84 bytes. For each of the 16 sub-blocks, byte j has `sub_scale[j]` in its low
      nibble and `sub_minimum[j]` in its high one. Bytes 80 and 81 are the f16 scale, and bytes 82
      and 83 the f16 minimum.

      For h from 0 to 1, i from 0 to 3 and j from 0 to 31, bits 2i and 2i + 1 of byte 16 + 32h + j
      are the code of element 128h + 32i + j.
    cases: ["quantize:q2_k:values:*", "dequantize:q2_k:codes:*"]
  q2_k.codes:
    text: >-
      All the fields come from quantize.range_search, with absolute errors. There are 16 trials,
      whose numerators go from 2.5 to 4.
    cases: ["quantize:q2_k:ties:*", "quantize:q2_k:patterns:*"]
  q2_k.tail:
    text: Rows hold whole blocks. Other widths are refused.
    cases: ["*:q2_k:refused:ragged"]
  q2_k.value:
    text: A code decodes to `code * (scale * sub_scale) - minimum * sub_minimum`.
    cases: ["dequantize:q2_k:codes:*", "dequantize:q2_k:scales:*"]
