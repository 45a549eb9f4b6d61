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
      A code decodes to `code * scale`. The format `int8_rowwise` cannot replace this one: it would
      store 127 times the scale, from which the scale does not always come back exactly.
    cases: ["dequantize:int8_channel:codes:*", "dequantize:int8_channel:scales:*"]
