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
      A block is the low four bits of its codes, their top two, a signed byte of scale for each of 16
      sub-blocks, then its f16 scale. In each half of the block, byte j of the first holds elements j
      and j + 64, and byte j of the second holds j, j + 32, j + 64 and j + 96.
    cases: ["quantize:q6_k:values:*", "dequantize:q6_k:codes:*", "prepare:q6_k:*"]
  q6_k.codes:
    text: The scales and the codes are those of quantize.peak_search, with 19 trials.
    cases: ["quantize:q6_k:ties:*", "quantize:q6_k:patterns:*"]
  q6_k.tail:
    text: Rows hold whole blocks. Other widths are refused.
    cases: ["*:q6_k:refused:ragged"]
  q6_k.value:
    text: A code decodes to (code - 32) * (scale * sub_scale).
    cases: ["dequantize:q6_k:codes:*", "dequantize:q6_k:scales:*"]
