name: quantize
title: Floats to a format's planes

buffers:
  x: {extent: "rows x columns elements, at its own strides", fill: 0}
  planes: {extent: "the shape that the format gives each plane, dense"}

rules:
  quantize.fill:
    text: An element past the end of a row or tensor reads as 0, which changes no block's range.
    cases: ["quantize:*:tail:*", "quantize:*:hazard:short_last_block"]
  quantize.transpose:
    text: Quantizing a transposed view gives the planes of its dense copy.
    cases: ["quantize:*:strides:*view=transposed*"]
