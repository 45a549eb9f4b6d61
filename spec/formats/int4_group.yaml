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
      Two codes of a row share a byte, with the even element in the low nibble. A zero point takes a
      byte, and one above 15 is refused. AWQ and GPTQ call a block a group.
    cases: ["quantize:int4_group:values:*", "dequantize:int4_group:codes:*",
            "dequantize:int4_group:refused:zero_point"]
  int4_group.scale:
    text: >-
      Set `low = min(min(x), 0)` and `high = max(max(x), 0)`. The scale is `(high - low) / 15`,
      rounded to `scale_dtype`. Every later step uses this rounded scale.
    cases: ["quantize:int4_group:values:*"]
  int4_group.codes:
    text: >-
      Set `zero_point = min(rne(-low / scale), 15)`, and then
      `code = clamp(rne(x / scale) + zero_point, 0, 15)`.
    cases: ["quantize:int4_group:ties:*"]
  int4_group.symmetric:
    text: >-
      With `symmetric=True`, the same formulas take `low = -amax`, `high = amax` and
      `zero_point = 8`, as in GPTQ.
    cases: ["quantize:int4_group:*symmetric=True*"]
  int4_group.zero_block:
    text: >-
      A zero block stores the scale 0, the zero point 8 and codes of 8. So does a block whose scale
      rounds to 0. The zero point is not 0 because GPTQ's first version could not store that.
    cases: ["quantize:int4_group:extremes:*"]
  int4_group.tail:
    text: The last block of a row may be short. A row of odd length is padded with code 0.
    cases: ["quantize:int4_group:tail:*", "dequantize:int4_group:tail:*"]
  int4_group.value:
    text: A code decodes to `(code - zero_point) * scale`.
    cases: ["dequantize:int4_group:codes:*", "dequantize:int4_group:hazard:zero_points"]
  int4_group.groups:
    text: >-
      With `g_idx`, column k takes the scale and the zero point of its row's block `g_idx[k]`. An
      index of a block that does not exist is refused. The encoder writes no `g_idx`.
    cases: ["dequantize:int4_group:groups:*", "dequantize:int4_group:refused:missing_group"]
