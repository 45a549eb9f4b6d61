name: q8_act
title: int8 activations with a scale and a sum per block
home: samebits

params:
  block_size: {choices: [32, 64, 128], default: 32}
blocks: {span: row, size: block_size, tail: padded}

planes:
  codes: {dtype: int8, per: element}
  scales: {dtype: float32, per: block}
  sums: {dtype: float32, per: block}
fields:
  code: {plane: codes}
  scale: {plane: scales}
  sum: {plane: sums}

encoder:
  family: symmetric
  limit: 127
  multiplier: limit/amax
  ties: even
  stores: step
  zero_block_scale: 1

rules:
  q8_act.packing:
    text: The codes are signed bytes, in the order of their elements.
    cases: ["quantize:q8_act:values:*", "dequantize:q8_act:codes:*"]
  q8_act.scale:
    text: The scale is `amax / 127`.
    cases: ["quantize:q8_act:values:*"]
  q8_act.codes:
    text: >-
      The code is `clamp(rne(x * (127 / amax)), -127, 127)`, as in ggml's AVX2 quantizer for Q8_1.
    cases: ["quantize:q8_act:ties:*"]
  q8_act.sum:
    text: >-
      The field `sum` is `scale * f32(n)`, where n is the integer sum of the block's codes. It may
      overflow to an infinity, which is stored as it is.
    cases: ["quantize:q8_act:values:*", "quantize:q8_act:extremes:*"]
  q8_act.zero_block:
    text: A zero block stores the scale 1, the sum 0 and codes of 0.
    cases: ["quantize:q8_act:extremes:*"]
  q8_act.tail:
    text: Each row is padded to whole blocks with code 0.
    cases: ["quantize:q8_act:tail:*", "dequantize:q8_act:tail:*"]
  q8_act.value:
    text: A code decodes to `code * scale`.
    cases: ["dequantize:q8_act:codes:*"]
