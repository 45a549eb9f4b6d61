name: q8_0
title: ggml's 8-bit blocks
home: ggml

blocks: {span: row, size: 32, tail: refused}

planes:
  blocks: {dtype: uint8, record: {elements: 32, bytes: 34}}
fields:
  scale:
    plane: blocks
    dtype: float16
    per: block
    pieces: [{byte: 0, count: 1, bits: 16}]
  code:
    plane: blocks
    dtype: int8
    per: element
    pieces: [{byte: 2, count: 32, bits: 8}]

encoder:
  family: symmetric
  limit: 127
  multiplier: 1/step
  ties: away
  stores: step
  zero_block_scale: 0
matmul: {sum: blocks}

rules:
  q8_0.packing:
    text: A block is its f16 scale and then 32 codes, each a signed byte.
    cases: ["quantize:q8_0:values:*", "dequantize:q8_0:codes:*"]
  q8_0.scale:
    text: Set `step = amax / 127`. The stored scale is `f16(step)`.
    cases: ["quantize:q8_0:values:*", "quantize:q8_0:extremes:*"]
  q8_0.codes:
    text: >-
      The code is `x * (1 / step)`, rounded to the nearest integer with ties away from zero. This
      uses the step before it is rounded to f16.
    cases: ["quantize:q8_0:ties:*"]
  q8_0.zero_block:
    text: Every byte of a zero block is 0.
    cases: ["quantize:q8_0:extremes:*"]
  q8_0.tail:
    text: Rows hold whole blocks. Other widths are refused.
    cases: ["*:q8_0:refused:ragged"]
  q8_0.value:
    text: A code decodes to `code * scale`.
    cases: ["dequantize:q8_0:codes:*"]
