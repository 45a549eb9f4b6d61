name: extend_to_u16
title: 4-bit or 8-bit codes to uint16
function: cast.extend_to_u16

operands:
  src: {shape: [...], dtype: uint8, fill: 0}
attributes:
  count: {type: int, least: 0}
  bits: {type: int, choices: [4, 8]}
requires:
  - test: size(src) >= ceil_div(count * bits, 8)
    otherwise: src has {size(src)} bytes; count = {count} needs {ceil_div(count * bits, 8)}
results:
  out: {shape: [count], dtype: uint16}

rules:
  extend_to_u16.value:
    text: >-
      With `bits = 8`, element j is byte j of `src`. With `bits = 4`, it is the low nibble of byte
      `j // 2` for an even j, and the high nibble for an odd one. Its upper bits are 0.
    cases: ["cast:extend_to_u16:values:*", "cast:extend_to_u16:known:*"]
  extend_to_u16.tail:
    text: All `count` elements are written, whatever their number.
    differs: LMDeploy ignores the last count % 8 of 4-bit codes.
    cases: ["cast:extend_to_u16:tail:*"]
