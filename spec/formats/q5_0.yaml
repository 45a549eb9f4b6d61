name: q5_0
title: ggml's 5-bit blocks
home: ggml

blocks: {span: row, size: 32, tail: refused}

planes:
  blocks: {dtype: uint8, record: {elements: 32, bytes: 22}}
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
    pieces:
      - {byte: 6, count: 32, bits: 4, lanes: [0, 4], run: 16}
      - {byte: 2, count: 32, bits: 1, lanes: [0, 1, 2, 3, 4, 5, 6, 7], shift: 4}

decoder: {offset: 16}
encoder: {family: peak}
matmul: {sum: blocks}

rules:
  q5_0.packing:
    text: >-
      A block starts with its f16 scale. Then comes a little-endian 32-bit word, whose bit j is the
      top bit of the code of element j. Of the last 16 bytes, byte j has the low four bits of the
      code of element j in its low nibble, and those of element j + 16 in its high one.
    cases: ["quantize:q5_0:values:*", "dequantize:q5_0:codes:*"]
  q5_0.codes:
    text: The scale and the codes come from quantize.peak.
    cases: ["quantize:q5_0:ties:*", "quantize:q5_0:patterns:*"]
  q5_0.tail:
    text: Rows hold whole blocks. Other widths are refused.
    cases: ["*:q5_0:refused:ragged"]
  q5_0.value:
    text: A code decodes to `(code - 16) * scale`.
    cases: ["dequantize:q5_0:codes:*"]
