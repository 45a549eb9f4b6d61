name: q5_k
title: ggml's 5-bit K-quant
home: ggml

blocks: {span: row, size: 256, sub_size: 32, tail: refused}

planes:
  blocks: {dtype: uint8, record: {elements: 256, bytes: 176}}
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
  # Sixteen 6-bit values in twelve bytes, as in q4_k.
  sub_scale:
    plane: blocks
    dtype: uint8
    per: sub_block
    pieces:
      - {byte: 4, count: 4, bits: 6}
      - {byte: 12, count: 4, bits: 4, first: 4}
      - {byte: 4, count: 4, bits: 2, first: 4, lanes: [6], shift: 4}
  sub_minimum:
    plane: blocks
    dtype: uint8
    per: sub_block
    pieces:
      - {byte: 8, count: 4, bits: 6}
      - {byte: 12, count: 4, bits: 4, first: 4, lanes: [4]}
      - {byte: 8, count: 4, bits: 2, first: 4, lanes: [6], shift: 4}
  code:
    plane: blocks
    dtype: uint8
    per: element
    pieces:
      - {byte: 48, count: 256, bits: 4, lanes: [0, 4], run: 32}
      - {byte: 16, count: 256, bits: 1, lanes: [0, 1, 2, 3, 4, 5, 6, 7], run: 32, shift: 4}

encoder: {family: range_search, first_tenth: -5, last_tenth: 10}
matmul: {sum: blocks}

rules:
  q5_k.packing:
    text: >-
      A block takes 176 bytes. The first 16 hold the scale, the minimum, the sub-scales and the
      sub-minimums as q4_k.packing says.

      For j from 0 to 31, bit i of byte 16 + j is the top bit of the code of element 32i + j. For i
      from 0 to 3, byte 48 + 32i + j has the low four bits of the code of element 64i + j in its low
      nibble, and those of element 64i + 32 + j in its high one.
    cases: ["dequantize:q5_k:codes:*", "prepare:q5_k:*"]
  q5_k.codes:
    text: >-
      All the fields come from quantize.range_search, with squared errors. There are 16 trials,
      whose numerators go from 30.5 to 32.
    cases: ["quantize:q5_k:ties:*", "quantize:q5_k:patterns:*"]
  q5_k.tail:
    text: Rows hold whole blocks. Other widths are refused.
    cases: ["*:q5_k:refused:ragged"]
  q5_k.value:
    text: A code decodes to `code * (scale * sub_scale) - minimum * sub_minimum`.
    cases: ["dequantize:q5_k:codes:*", "dequantize:q5_k:scales:*"]
