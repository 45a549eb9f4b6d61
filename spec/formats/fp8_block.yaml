name: fp8_block
title: E4M3 with a scale for each 128 x 128 block
home: DeepSeek-V3

blocks: {span: row, size: 128, rows: 128, tail: short}

planes:
  codes: {dtype: uint8, per: element}
  scales: {dtype: float32, per: block}
fields:
  code: {plane: codes}
  scale: {plane: scales}

decoder: {minifloat: {exponent_bits: 4, mantissa_bits: 3, has_nan: true}}
encoder: {family: minifloat, zero_block_scale: 1}
# It has the folded matmul alone.
fold: {}

rules:
  fp8_block.blocks:
    text: >-
      A block is 128 rows by 128 columns of the last two dimensions, and the blocks at the edges may
      be smaller. Each matrix of a stack has its own blocks, and its scales are in row-major order.
    cases: ["quantize:fp8_block:bands:*", "dequantize:fp8_block:bands:*", "*:fp8_block:tail:*",
            "quantize:fp8_block:refused:vector"]
  fp8_block.scale:
    text: >-
      The scale is `amax / largest_level`. Checkpoints call it weight_scale_inv, although decoding
      multiplies by it.
    cases: ["quantize:fp8_block:values:*"]
  fp8_block.codes:
    text: The codes come from quantize.minifloat, as in DeepSeek-V3 and torchao.
    differs: >-
      transformers and DeepGEMM multiply by a reciprocal, which moves about one code in a thousand.
    cases: ["quantize:fp8_block:ties:*", "quantize:fp8_block:hazard:double_rounding"]
  fp8_block.zero_block:
    text: A zero block stores the scale 1 and codes of 0, as in transformers.
    differs: DeepSeek-V3 has no guard for a zero block, and DeepGEMM floors amax at 1e-4.
    cases: ["quantize:fp8_block:extremes:*"]
  fp8_block.value:
    text: >-
      A code decodes to `table[code] * scale`. The levels are those of E4M3. Codes 127 and 255 are
      NaN, and the encoder never writes them.
    cases: ["dequantize:fp8_block:codes:*", "dequantize:fp8_block:scales:*"]
