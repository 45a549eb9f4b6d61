name: prepare
title: A weight's planes to a backend's own layout
function: prepare
inherits: matmul

operands:
  w: {shape: [N, K], forms: [planes], fill: 0}
results:
  out: {shape: [N, K], forms: [prepared]}

constants:
  size_limit_percent: {value: 110, text: "The most that a prepared weight takes, in percent of its stored size."}
  size_limit_min_side: {value: 1024, text: The least N and K for which the size limit holds.}

rules:
  prepare.size:
    text: >-
      A prepared weight of 4-bit or 8-bit codes takes at most `size_limit_percent` percent of its
      stored size. That holds if N and K are both at least `size_limit_min_side`, or are multiples
      of 64. Padding to whole tiles may cost a smaller weight more. Codes of 5 and 6 bits take a
      byte each.
    cases: ["prepare:*:size:*"]
