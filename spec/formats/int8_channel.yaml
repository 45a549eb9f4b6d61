name: int8_channel
title: int8 with a step for each row
home: compressed-tensors

blocks: {span: row, size: row, tail: short}

planes:
  codes: {dtype: int8, per: element}
  scales: {dtype: float32, per: block}
fields:
  code: {plane: codes}
  scale: {plane: scales}

# So that a row without -128 folds to itself.
fold: {least_level: 127.0}

rules:
  int8_channel.value:
    text: >-
      A code decodes to code * scale. int8_rowwise stores 127 times that scale, which does not always
      give it back.
    cases: ["dequantize:int8_channel:codes:*", "dequantize:int8_channel:scales:*"]
