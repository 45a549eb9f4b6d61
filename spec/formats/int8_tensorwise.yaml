name: int8_tensorwise
title: int8 with one scale for the tensor
home: bitsandbytes

blocks: {span: row, size: tensor, tail: short}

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
  int8_tensorwise.packing:
    text: The codes have the tensor's shape, and are row-major whatever the strides of the input.
    cases: ["quantize:int8_tensorwise:values:*", "quantize:int8_tensorwise:strides:*"]
  int8_tensorwise.scale:
    text: The tensor is one block. Its scale is its `amax`, or 0 if the tensor is empty.
    cases: ["quantize:int8_tensorwise:tail:*", "quantize:int8_tensorwise:empty:*"]
  int8_tensorwise.codes:
    text: >-
      The code is `rne(x * ((1 / amax) * 127))`, which is the formula of LLM.int8(). If
      `amax > reciprocal_ceiling`, first multiply both x and amax by `reciprocal_prescale`, as
      arithmetic.reciprocal says.
    differs: >-
      LLM.int8() takes an approximate reciprocal on CUDA. SwitchBack multiplies in another order,
      and in f16 for f16 input.
    cases: ["quantize:int8_tensorwise:ties:*"]
  int8_tensorwise.zero_block:
    text: A zero block stores the scale 0 and codes of 0.
    cases: ["quantize:int8_tensorwise:extremes:*"]
  int8_tensorwise.value:
    text: >-
      A code decodes to `(code * (scale / 128)) * (128 * (1 / divisor))`. The powers of two keep the
      first product finite. Otherwise they change no bit of bitsandbytes'
      `(code * scale) * (1 / divisor)`.
    cases: ["dequantize:int8_tensorwise:codes:*", "dequantize:int8_tensorwise:scales:*"]
