name: extend_to_u16
title: 4-bit or 8-bit codes to uint16

buffers:
  src: {extent: "ceil(count * bits/8) bytes", fill: 0}
  out: {extent: "count elements"}

rules:
  extend_to_u16.value:
    text: Each code is zero-extended. 4-bit codes are read low nibble first.
    cases: ["cast:extend_to_u16:values:*", "cast:extend_to_u16:known:*"]
  extend_to_u16.tail:
    text: All count elements are written.
    differs: LMDeploy ignores the last count % 8 of 4-bit codes.
    cases: ["cast:extend_to_u16:tail:*"]
