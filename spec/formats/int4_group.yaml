name: int4_group
title: 4-bit integers with a scale and a zero point per group, the values of AWQ and GPTQ
home: samebits

params:
  block_size: {choices: [32, 64, 128], default: 128}
  scale_dtype: {choices: [float16, bfloat16], default: float16}
  symmetric: {choices: [false, true], default: false, listed: unless_default}
blocks: {span: row, size: block_size, tail: short}

planes:
  codes: {dtype: uint8, record: {elements: 2, bytes: 1}}
  scales: {dtype: scale_dtype, per: block}
  zeros: {dtype: uint8, per: block}
  g_idx: {dtype: int32, per: column, optional: true}
fields:
  code:
    plane: codes
    dtype: uint8
    per: element
    pieces: [{byte: 0, count: 2, bits: 4, lanes: [0, 4]}]
  scale: {plane: scales}
  zero_point: {plane: zeros}
  group: {plane: g_idx}

encoder: {family: range, zero_block_code: 8}
matmul: {sum: blocks}

rules:
  int4_group.packing:
    text: >-
      Two codes share a byte, the even element in the low nibble. A zero point takes a byte, and
      one above 15 is refused.
    cases: ["quantize:int4_group:values:*", "dequantize:int4_group:codes:*",
            "dequantize:int4_group:refused:zero_point"]
  int4_group.scale:
    text: >-
      With low = min(0, min x) and high = max(0, max x), the scale is (high - low)/15 rounded to the
      scale dtype. Every later step uses this rounded scale.
    cases: ["quantize:int4_group:values:*"]
  int4_group.codes:
    text: >-
      The zero point is min(rne(-low/scale), 15), and the code is
      clamp(rne(x/scale) + zero point, 0, 15).
    cases: ["quantize:int4_group:ties:*"]
  int4_group.symmetric:
    text: >-
      With symmetric=True, low is -amax, high is amax, and the zero point is 8, as in GPTQ.
    cases: ["quantize:int4_group:*symmetric=True*"]
  int4_group.zero_block:
    text: >-
      A zero block, or one whose scale rounds to 0, stores scale 0 with code and zero point 8.
      GPTQ's first version could not store a zero point of 0.
    cases: ["quantize:int4_group:extremes:*"]
  int4_group.tail:
    text: The last group of a row may be short. A row of odd length is padded with code 0.
    cases: ["quantize:int4_group:tail:*", "dequantize:int4_group:tail:*"]
  int4_group.value:
    text: A code decodes to (code - zero point) * scale.
    cases: ["dequantize:int4_group:codes:*", "dequantize:int4_group:hazard:zero_points"]
  int4_group.groups:
    text: >-
      With g_idx, column k takes the scale and zero point of group g_idx[k]. A group that does not
      exist is refused. The encoder writes no g_idx.
    cases: ["dequantize:int4_group:groups:*", "dequantize:int4_group:refused:missing_group"]
