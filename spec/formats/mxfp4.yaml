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
    text: Two codes share a byte, the even element in the low nibble, as in gpt-oss.
    cases: ["quantize:mxfp4:values:*", "dequantize:mxfp4:codes:*"]
  mxfp4.scale:
    text: >-
      With amax = f * 2^p and 1 <= f < 2, the scale byte is p + 125, plus one if f is above the scale
      rule's bound. floor is the rule of the OCP and of ggml, even that of compressed-tensors, and
      rceil the smallest scale under which nothing is clamped.
    cases: ["quantize:mxfp4:values:*", "quantize:mxfp4:hazard:scale_rule*"]
  mxfp4.codes:
    text: The code is that of quantize.minifloat.
    differs: ggml breaks ties toward zero and drops the sign of zero.
    cases: ["quantize:mxfp4:ties:*"]
  mxfp4.zero_block:
    text: >-
      A zero block stores scale byte 0 and code 0. A block that is not finite stores scale byte 255.
    differs: torchao keeps each element's sign in a zero block.
    cases: ["quantize:mxfp4:extremes:*"]
  mxfp4.tail:
    text: The last block of a row may be short. A row of odd length is padded with code 0.
    cases: ["quantize:mxfp4:tail:*", "dequantize:mxfp4:tail:*"]
  mxfp4.value:
    text: >-
      A code decodes to its E2M1 level times 2^(byte - 127). The scale floor makes zero of bytes up
      to 16. Byte 255 is NaN.
    differs: ggml reads a finite scale from byte 255.
    cases: ["dequantize:mxfp4:codes:*", "dequantize:mxfp4:scales:*", "dequantize:mxfp4:hazard:*"]
