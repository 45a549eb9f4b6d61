name: compact_to_u4
title: Bytes to 4-bit codes
function: cast.compact_to_u4

operands:
  codes: {shape: [...], dtype: uint8, fill: 0}
results:
  out: {shape: ["ceil_div(size(codes), 2)"], dtype: uint8}

rules:
  compact_to_u4.value:
    text: The low four bits of each code are packed, low nibble first.
    differs: In LMDeploy a code above 15 spills into its neighbour.
    cases: ["cast:compact_to_u4:values:*", "cast:compact_to_u4:known:*"]
  compact_to_u4.tail:
    text: All n codes are packed and an odd n is padded with 0.
    differs: LMDeploy ignores the last n % 8 codes.
    cases: ["cast:compact_to_u4:tail:*"]
