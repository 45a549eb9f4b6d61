name: extend_to_u8
title: 4-bit codes to bytes

buffers:
  packed: {extent: "ceil(count/2) bytes", fill: 0}
  out: {extent: "count bytes"}

rules:
  extend_to_u8.value:
    text: Element j is the low nibble of byte j/2 for even j, and the high one for odd j.
    cases: ["cast:extend_to_u8:values:*", "cast:extend_to_u8:known:*"]
  extend_to_u8.tail:
    text: All count elements are written.
    differs: LMDeploy ignores the last count % 8 codes.
    cases: ["cast:extend_to_u8:tail:*"]
