name: q4_0
title: ggml's 4-bit blocks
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

decoder: {offset: 8}
encoder: {family: peak}
matmul: {sum: blocks}

rules:
  q4_0.packing:
    text: >-
      A block is its f16 scale and then 16 bytes of codes. Byte j of those holds element j in its
      low nibble and element j + 16 in its high one.
    cases: ["quantize:q4_0:values:*", "dequantize:q4_0:codes:*"]
  q4_0.codes:
    text: The scale and the codes come from quantize.peak.
    cases: ["quantize:q4_0:ties:*", "quantize:q4_0:patterns:*"]
  q4_0.tail:
    text: Rows hold whole blocks. Other widths are refused.
    cases: ["*:q4_0:refused:ragged"]
  q4_0.value:
    text: A code decodes to `(code - 8) * scale`.
    cases: ["dequantize:q4_0:codes:*"]
