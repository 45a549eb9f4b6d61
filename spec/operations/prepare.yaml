name: prepare
title: A weight's planes to a backend's own layout, and back

buffers:
  planes: {extent: "the shape that the format gives each plane, dense", fill: 0}
  tiles: {extent: "the shapes that the backend declares, dense", fill: 0}

constants:
  size_limit_percent: 110
  size_limit_min_side: 1024

rules:
  prepare.reversible:
    text: unprepare gives back every byte of every plane, padding and NaN payloads included.
    cases: ["prepare:*:tail:*", "prepare:*:groups:*"]
  prepare.size:
    text: >-
      A prepared weight of 4- or 8-bit codes takes at most the size limit of its stored size, when both its sides are at
      least the minimum side, or are multiples of 64. Padding to whole tiles may cost a smaller weight more.
      Codes of 5 and 6 bits take a byte each.
    cases: ["prepare:*:size:*"]
