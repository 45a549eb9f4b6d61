name: q4_k
title: ggml's 4-bit K-quant
home: ggml

blocks: {span: row, size: 256, sub_size: 32, tail: refused}

planes:
  blocks: {dtype: uint8, record: {elements: 256, bytes: 144}}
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
  # Twelve bytes hold sixteen 6-bit values. Those of sub-blocks 0 to 3 are whole in bytes 4 to 11.
  # The others keep their low four bits in bytes 12 to 15, and their top two above the whole ones.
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
    pieces: [{byte: 16, count: 256, bits: 4, lanes: [0, 4], run: 32}]

encoder: {family: range_search, first_tenth: -10, last_tenth: 10}
matmul: {sum: blocks}

rules:
  q4_k.packing:
    text: >-
      A block takes 144 bytes. Bytes 0 and 1 are its f16 scale, and bytes 2 and 3 its f16 minimum.

      Each of the 8 sub-blocks has a 6-bit `sub_scale` and a 6-bit `sub_minimum`. For j from 0 to 3,
      byte 4 + j has `sub_scale[j]` in its low six bits, and the top two bits of `sub_scale[4 + j]`
      above them. Byte 8 + j is the same for `sub_minimum`. Byte 12 + j has the low four bits of
      `sub_scale[4 + j]` in its low nibble, and those of `sub_minimum[4 + j]` in its high one.

      The codes start at byte 16. For i from 0 to 3 and j from 0 to 31, byte 16 + 32i + j has the
      code of element 64i + j in its low nibble, and that of element 64i + 32 + j in its high one.
    cases: ["dequantize:q4_k:codes:*", "prepare:q4_k:*"]
  q4_k.codes:
    text: >-
      All the fields come from quantize.range_search, with squared errors. There are 21 trials,
      whose numerators go from 14 to 16.
    cases: ["quantize:q4_k:ties:*", "quantize:q4_k:patterns:*"]
  q4_k.tail:
    text: Rows hold whole blocks. Other widths are refused.
    cases: ["*:q4_k:refused:ragged"]
  q4_k.value:
    text: A code decodes to `code * (scale * sub_scale) - minimum * sub_minimum`.
    cases: ["dequantize:q4_k:codes:*", "dequantize:q4_k:scales:*"]
