name: extend_to_u8
title: 4-bit codes to bytes
function: cast.extend_to_u8

operands:
  packed: {shape: [...], dtype: uint8, fill: 0}
attributes:
  count: {type: int, least: 0}
requires:
  - test: size(packed) >= ceil_div(count, 2)
    otherwise: packed has {size(packed)} bytes; count = {count} needs {ceil_div(count, 2)}
results:
  out: {shape: [count], dtype: uint8}

rules:
  extend_to_u8.value:
    text: >-
      Element j is the low nibble of byte `j // 2` for an even j, and the high nibble for an odd
      one.
    cases: ["cast:extend_to_u8:values:*", "cast:extend_to_u8:known:*"]
  extend_to_u8.tail:
    text: All `count` elements are written, whatever their number.
    differs: LMDeploy ignores the last count % 8 codes.
    cases: ["cast:extend_to_u8:tail:*"]
