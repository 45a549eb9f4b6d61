name: q4_1
title: ggml's 4-bit blocks with a minimum
home: ggml

blocks: {span: row, size: 32, tail: refused}

planes:
  blocks: {dtype: uint8, record: {elements: 32, bytes: 20}}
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
    pieces: [{byte: 4, count: 32, bits: 4, lanes: [0, 4], run: 16}]

decoder: {minimum: added}
encoder: {family: min_max}
matmul: {sum: blocks}

rules:
  q4_1.packing:
    text: >-
      A block is its f16 scale, its f16 minimum, and then 16 bytes of codes. Byte j of those holds
      element j in its low nibble and element j + 16 in its high one.
    cases: ["quantize:q4_1:values:*", "dequantize:q4_1:codes:*"]
  q4_1.codes:
    text: The scale, the minimum and the codes come from quantize.min_max.
    cases: ["quantize:q4_1:ties:*", "quantize:q4_1:patterns:*"]
  q4_1.tail:
    text: Rows hold whole blocks. Other widths are refused.
    cases: ["*:q4_1:refused:ragged"]
  q4_1.value:
    text: >-
      A code decodes to `code * scale + minimum`. So the mw of the matmuls is `-minimum`, as
      dequantize.added_minimum says.
    cases: ["dequantize:q4_1:codes:*", "dequantize:q4_1:scales:*"]
