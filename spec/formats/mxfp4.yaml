name: mxfp4
title: OCP microscaling FP4, with E2M1 elements and UE8M0 scales
home: torchao

params:
  scale_rule: {choices: [floor, even, rceil, ceil], default: floor}
blocks: {span: row, size: 32, tail: short}

planes:
  codes: {dtype: uint8, record: {elements: 2, bytes: 1}}
  scales: {dtype: uint8, per: block}
fields:
  code:
    plane: codes
    dtype: uint8
    per: element
    pieces: [{byte: 0, count: 2, bits: 4, lanes: [0, 4]}]
  scale: {plane: scales}

decoder: {minifloat: {exponent_bits: 2, mantissa_bits: 1}, scale: ue8m0}
encoder:
  family: minifloat
  # By scale rule, as f32 bit patterns: never, from 1.75 on, above 1.5, and above 1.
  rounds_up_above: {floor: 0x3fffffff, even: 0x3fdfffff, rceil: 0x3fc00000, ceil: 0x3f800000}
# With 2, every level is an integer.
matmul: {sum: blocks, table_scale: 2}
# 127/8, so that the levels under a row's largest scale fold to 8 times themselves.
fold: {least_level: 15.875}

rules:
  mxfp4.packing:
    text: Two codes of a row share a byte, with the even element in the low nibble, as in gpt-oss.
    cases: ["quantize:mxfp4:values:*", "dequantize:mxfp4:codes:*"]
  mxfp4.scale:
    text: >-
      The scale is a power of two, and the field holds its exponent plus 127 in a byte. The
      parameter `scale_rule` says when it rounds up. The choice floor is the rule of the OCP and of
      ggml, and even is that of compressed-tensors. The choice rceil gives the smallest scale under
      which no element is clamped.
    steps:
      - Write `amax = f * 2^p`, with an integer p and `1 <= f < 2`.
      - The byte is `p + 126` if `f > rounds_up_above[scale_rule]`, and otherwise `p + 125`.
    cases: ["quantize:mxfp4:values:*", "quantize:mxfp4:hazard:scale_rule*"]
  mxfp4.codes:
    text: The codes come from quantize.minifloat, with `scale = 2^(b - 127)` for the stored byte b.
    differs: ggml breaks ties toward zero and drops the sign of zero.
    cases: ["quantize:mxfp4:ties:*"]
  mxfp4.zero_block:
    text: >-
      A zero block stores the scale byte 0 and codes of 0. A block that is not finite stores the
      scale byte 255 and codes of 0.
    differs: torchao keeps each element's sign in a zero block.
    cases: ["quantize:mxfp4:extremes:*"]
  mxfp4.tail:
    text: The last block of a row may be short. A row of odd length is padded with code 0.
    cases: ["quantize:mxfp4:tail:*", "dequantize:mxfp4:tail:*"]
  mxfp4.value:
    text: >-
      A code decodes to `table[code] * scale`, and the levels are those of E2M1. For the stored byte
      b, `scale = 2^(b - 127)`. Bytes up to 16 are below `scale_floor`, so they give a scale of 0.
      Byte 255 gives NaN.
    differs: ggml reads a finite scale from byte 255.
    cases: ["dequantize:mxfp4:codes:*", "dequantize:mxfp4:scales:*", "dequantize:mxfp4:hazard:*"]
