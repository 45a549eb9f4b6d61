name: fp8_channel
title: E4M3 with a scale for each row
home: compressed-tensors

blocks: {span: row, size: row, tail: short}

planes:
  codes: {dtype: uint8, per: element}
  scales: {dtype: float32, per: block}
fields:
  code: {plane: codes}
  scale: {plane: scales}

decoder: {minifloat: {exponent_bits: 4, mantissa_bits: 3, has_nan: true}}
fold: {}

rules:
  fp8_channel.value:
    text: >-
      A code decodes to `table[code] * scale`, with the scale of its row. The levels are those of
      E4M3, in which codes 127 and 255 are NaN. A checkpoint that has one scale for a tensor gives
      it to every row.
    cases: ["dequantize:fp8_channel:codes:*", "dequantize:fp8_channel:scales:*"]
