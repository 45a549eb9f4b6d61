name: q5_1
title: ggml's 5-bit blocks with a minimum
home: ggml

blocks: {span: row, size: 32, tail: refused}

planes:
  blocks: {dtype: uint8, record: {elements: 32, bytes: 24}}
fields:
  scale:
    plane: blocks
    dtype: float16
    per: block
    pieces: [{byte: 0, count: 1, bits: 16}]
  minimum:
    plane: blocks
    dtype: float16
    per: block
    pieces: [{byte: 2, count: 1, bits: 16}]
  code:
    plane: blocks
    dtype: uint8
    per: element
    pieces:
      - {byte: 8, count: 32, bits: 4, lanes: [0, 4], run: 16}
      - {byte: 4, count: 32, bits: 1, lanes: [0, 1, 2, 3, 4, 5, 6, 7], shift: 4}

decoder: {minimum: added}
encoder: {family: min_max}
matmul: {sum: blocks}

rules:
  q5_1.packing:
    text: >-
      A block is its f16 scale, its f16 minimum, and then 20 bytes of codes. Those are the word and
      the 16 bytes of q5_0.packing.
    cases: ["quantize:q5_1:values:*", "dequantize:q5_1:codes:*"]
  q5_1.codes:
    text: The scale, the minimum and the codes come from quantize.min_max.
    cases: ["quantize:q5_1:ties:*", "quantize:q5_1:patterns:*"]
  q5_1.tail:
    text: Rows hold whole blocks. Other widths are refused.
    cases: ["*:q5_1:refused:ragged"]
  q5_1.value:
    text: >-
      A code decodes to `code * scale + minimum`. So the mw of the matmuls is `-minimum`, as
      dequantize.added_minimum says.
    cases: ["dequantize:q5_1:codes:*", "dequantize:q5_1:scales:*"]
