name: q6_k
title: ggml's 6-bit K-quant
home: ggml

blocks: {span: row, size: 256, sub_size: 16, tail: refused}

planes:
  blocks: {dtype: uint8, record: {elements: 256, bytes: 210}}
fields:
  code:
    plane: blocks
    dtype: uint8
    per: element
    pieces:
      - {byte: 0, count: 256, bits: 4, lanes: [0, 4], run: 64}
      - {byte: 128, count: 256, bits: 2, lanes: [0, 2, 4, 6], run: 32, shift: 4}
  sub_scale:
    plane: blocks
    dtype: int8
    per: sub_block
    pieces: [{byte: 192, count: 16, bits: 8}]
  scale:
    plane: blocks
    dtype: float16
    per: block
    pieces: [{byte: 208, count: 1, bits: 16}]

decoder: {offset: 32}
encoder: {family: peak_search, first_tenth: -9, last_tenth: 9}
matmul: {sum: blocks}

rules:
  q6_k.packing:
    text: >-
      A block takes 210 bytes. For each of the 16 sub-blocks, byte 192 + j is `sub_scale[j]`, which
      is signed. The last two bytes are the f16 scale.

      For h from 0 to 1 and j from 0 to 63, byte 64h + j has the low four bits of the code of
      element 128h + j in its low nibble, and those of element 128h + 64 + j in its high one. For i
      from 0 to 3 and j from 0 to 31, bits 2i and 2i + 1 of byte 128 + 32h + j are the top two bits
      of the code of element 128h + 32i + j.
    cases: ["quantize:q6_k:values:*", "dequantize:q6_k:codes:*", "prepare:q6_k:*"]
  q6_k.codes:
    text: All the fields come from quantize.peak_search, with 19 trials, and quantize.peak_scales.
    cases: ["quantize:q6_k:ties:*", "quantize:q6_k:patterns:*"]
  q6_k.tail:
    text: Rows hold whole blocks. Other widths are refused.
    cases: ["*:q6_k:refused:ragged"]
  q6_k.value:
    text: A code decodes to `(code - 32) * (scale * sub_scale)`.
    cases: ["dequantize:q6_k:codes:*", "dequantize:q6_k:scales:*"]
