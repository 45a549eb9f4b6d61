name: transpose_u4
title: The transpose of a 4-bit matrix

buffers:
  packed: {extent: "ceil(rows * cols/2) bytes", fill: 0}
  out: {extent: "ceil(rows * cols/2) bytes"}

rules:
  transpose_u4.value:
    text: Nibble r * cols + c becomes nibble c * rows + r. Nibbles count from the low one of byte 0.
    cases: ["cast:transpose_u4:values:*", "cast:transpose_u4:known:*"]
  transpose_u4.tail:
    text: >-
      Rows are not padded, so one may start in the middle of a byte. An odd total is padded with 0.
    differs: LMDeploy writes nothing unless both sides are multiples of 8.
    cases: ["cast:transpose_u4:tail:*"]
