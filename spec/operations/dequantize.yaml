name: dequantize
title: A format's planes to floats
function: dequantize

operands:
  w: {shape: [...], forms: [planes], fill: 0}
attributes:
  dtype: {type: dtype}
results:
  out: {shape: [...], dtype: dtype}

rules:
  dequantize.value:
    text: >-
      Every format decodes as (level - zero_point) * (scale * sub_scale) - minimum * sub_minimum,
      leaving out the fields that it lacks. The level is table[code], or the code less the
      format's offset. Likewise, a sub-scale is the stored one less the format's sub-scale offset.
    cases: ["dequantize:*:codes:*"]
  dequantize.added_minimum:
    text: >-
      Where the decoder says that the minimum is added, the stored one reads with the opposite sign.
      The matmul takes the same minimum.
    cases: ["dequantize:q4_1:*", "matmul:q4_1:*"]
  dequantize.nested:
    text: >-
      A nested scale is what its code decodes to in the format's nesting, plus the offset, which is
      read like a stored scale. The sum reads as +0 below the scale floor, and as NaN unless finite.
      The matmul takes the same scale.
    cases: ["dequantize:*nested=True*", "matmul:*nested=True*"]
  dequantize.row_scale:
    text: >-
      With a row scale, a block's scale is its E4M3 level times that. Both the row scale and the
      product are read like a stored scale.
    cases: ["dequantize:nvfp4:scales:*"]
  dequantize.padding:
    text: Codes that pad a byte or a block are not decoded, whatever they hold.
    cases: ["dequantize:*:tail:*"]
