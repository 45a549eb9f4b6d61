name: transpose_u4
title: The transpose of a 4-bit matrix
function: cast.transpose_u4

operands:
  packed: {shape: [...], dtype: uint8, fill: 0}
attributes:
  rows: {type: int, least: 0}
  cols: {type: int, least: 0}
requires:
  - test: size(packed) == ceil_div(rows * cols, 2)
    otherwise: >-
      packed has {size(packed)} bytes; {rows} rows by {cols} cols need {ceil_div(rows * cols, 2)}
results:
  out: {shape: [size(packed)], dtype: uint8}

rules:
  transpose_u4.value:
    text: >-
      Nibble `r * cols + c` becomes nibble `c * rows + r`. Nibbles are counted from the low one of
      byte 0.
    cases: ["cast:transpose_u4:values:*", "cast:transpose_u4:known:*"]
  transpose_u4.tail:
    text: >-
      Rows are not padded, so a row may start in the middle of a byte. If the number of nibbles is
      odd, the last high nibble is 0.
    differs: LMDeploy writes nothing unless both sides are multiples of 8.
    cases: ["cast:transpose_u4:tail:*"]
