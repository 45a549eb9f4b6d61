name: unprepare
title: A prepared weight to its planes again
function: unprepare

operands:
  w: {shape: [N, K], forms: [prepared], fill: 0}
results:
  out: {shape: [N, K], forms: [planes]}

rules:
  prepare.reversible:
    text: >-
      The result has every byte of every plane that was prepared, padding and NaN payloads included.
    cases: ["prepare:*:tail:*", "prepare:*:groups:*"]
