name: compact_to_u4
title: Bytes to 4-bit codes
function: cast.compact_to_u4

operands:
  codes: {shape: [...], dtype: uint8, fill: 0}
results:
  out: {shape: ["ceil_div(size(codes), 2)"], dtype: uint8}

rules:
  compact_to_u4.value:
    text: >-
      The codes are taken in row-major order. Byte j of the result has the low four bits of code
      `2 * j` in its low nibble, and those of code `2 * j + 1` in its high one.
    differs: In LMDeploy a code above 15 spills into its neighbour.
    cases: ["cast:compact_to_u4:values:*", "cast:compact_to_u4:known:*"]
  compact_to_u4.tail:
    text: Every code is packed. If their number is odd, the last high nibble is 0.
    differs: LMDeploy ignores the last n % 8 codes.
    cases: ["cast:compact_to_u4:tail:*"]
