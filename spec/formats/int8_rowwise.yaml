name: int8_rowwise
title: int8 with one scale per row
home: bitsandbytes

blocks: {span: row, size: row, tail: short}

planes:
  codes: {dtype: int8, per: element}
  absmax: {dtype: float32, per: block}
fields:
  code: {plane: codes}
  scale: {plane: absmax}

decoder: {divisor: 127}
encoder:
  family: symmetric
  limit: 127
  multiplier: (1/amax)*limit
  ties: even
  stores: amax
  zero_block_scale: 0
matmul: {sum: whole_row, activation: int8_rowwise}

rules:
  int8_rowwise.packing:
    text: The codes have the tensor's shape, and are row-major whatever the strides of the input.
    cases: ["quantize:int8_rowwise:values:*", "quantize:int8_rowwise:strides:*"]
  int8_rowwise.scale:
    text: Each row is one block. Its scale is its `amax`, or 0 if the row is empty.
    cases: ["quantize:int8_rowwise:tail:*", "quantize:int8_rowwise:empty:*"]
  int8_rowwise.codes:
    text: >-
      The code is `rne(x * ((1 / amax) * 127))`, which is the formula of LLM.int8(). If
      `amax > reciprocal_ceiling`, first multiply both x and amax by `reciprocal_prescale`, as
      arithmetic.reciprocal says.
    differs: >-
      LLM.int8() takes an approximate reciprocal on CUDA, and can set outliers aside by a threshold.
      SwitchBack divides by amax instead, and keeps amax in f16.
    cases: ["quantize:int8_rowwise:ties:*"]
  int8_rowwise.zero_block:
    text: A zero block stores the scale 0 and codes of 0.
    cases: ["quantize:int8_rowwise:extremes:*"]
  int8_rowwise.value:
    text: >-
      A code decodes to `(code * (scale / 128)) * (128 * (1 / divisor))`. The powers of two keep the
      first product finite. Otherwise they change no bit of bitsandbytes'
      `(code * scale) * (1 / divisor)`.
    cases: ["dequantize:int8_rowwise:codes:*", "dequantize:int8_rowwise:scales:*"]
