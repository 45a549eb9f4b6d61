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
      Every format decodes by these steps, and each format's page gives the formula that they come
      to. An element takes the fields of its own block and sub-block.
    steps:
      - >-
        Find the element's level. In a format with a table, `level = table[code]`. In one with zero
        points, `level = code - zero_point`. In any other, `level = code - code_offset`.
      - >-
        Read the block's scale as arithmetic.scale_floor says. A scale that is nested, lies under a
        row scale or is a power of two in a byte is worked out as dequantize.nested,
        dequantize.row_scale or mxfp4.value says.
      - >-
        In a format with sub-scales, set `d = scale * (sub_scale - sub_scale_offset)`. In any other,
        set `d = scale`.
      - >-
        Set `y = level * d`. A format with a `divisor` has the formula of int8_rowwise.value
        instead.
      - >-
        In a format with a minimum, read it like a scale, and change its sign if
        dequantize.added_minimum applies. Set `mw = minimum * sub_minimum`, or `mw = minimum` in a
        format without sub-minimums. Then set `y = y - mw`.
      - Round y to the output dtype, as arithmetic.output says.
    cases: ["dequantize:*:codes:*"]
  dequantize.added_minimum:
    text: >-
      The formats `q4_1` and `q5_1` add their minimum, where the others subtract it. Their stored
      minimum therefore reads with the opposite sign, in decoding and in both matmuls.
    cases: ["dequantize:q4_1:*", "matmul:q4_1:*"]
  dequantize.nested:
    text: >-
      With `nested=True`, the field `scale` holds a code of `dynamic8` for each block, and block i
      belongs to the outer block `i // outer_blocks`. Decoding and both matmuls find a block's scale
      by these steps.
    steps:
      - >-
        Decode the block's code to an f32 v as dynamic8.value says, with the `nested_scale` of its
        outer block as the scale. That scale is read with the higher floor of `dynamic8`.
      - Read `nested_offset` as arithmetic.scale_floor says.
      - >-
        The block's scale is `floored(v + nested_offset, scale_floor)`, or NaN if that is not
        finite.
    cases: ["dequantize:*nested=True*", "matmul:*nested=True*"]
  dequantize.row_scale:
    text: >-
      In a format with a row scale, the field `scale` holds an E4M3 code, whose level b is in the
      table of `fp8_block`. Read the row's `row_scale` as arithmetic.scale_floor says. The block's
      scale is `b * row_scale`, which is then read in the same way.
    cases: ["dequantize:nvfp4:scales:*"]
  dequantize.padding:
    text: A code that only pads a byte or a block is not decoded, whatever it holds.
    cases: ["dequantize:*:tail:*"]
