name: fp4
title: bitsandbytes' 4-bit float, which is not E2M1
home: bitsandbytes

params:
  block_size: {choices: [32, 64, 128, 256, 512, 1024, 2048, 4096], default: 64}
  nested: {choices: [false, true], default: false}
blocks: {span: flat, size: block_size, tail: short}
nesting: {format: dynamic8, block_size: 256}

planes:
  codes: {dtype: uint8, record: {elements: 2, bytes: 1}}
  absmax: {dtype: float32, per: block}
  nested_absmax: {dtype: float32, per: outer_block}
  nested_offset: {dtype: float32, per: tensor}
fields:
  code:
    plane: codes
    dtype: uint8
    per: element
    pieces: [{byte: 0, count: 2, bits: 4, lanes: [4, 0]}]
  scale: {plane: absmax}
  nested_scale: {plane: nested_absmax}
  nested_offset: {plane: nested_offset}

# Tables and thresholds are f32 bit patterns.
decoder:
  table: [0x00000000, 0x3baaaaab, 0x3f2aaaab, 0x3f800000, 0x3eaaaaab, 0x3f000000, 0x3e2aaaab,
          0x3e800000, 0x80000000, 0xbbaaaaab, 0xbf2aaaab, 0xbf800000, 0xbeaaaaab, 0xbf000000,
          0xbe2aaaab, 0xbe800000]
encoder:
  family: codebook
  thresholds: [0x3b2aaab9, 0x3db00000, 0x3e555555, 0x3e955555, 0x3ed55556, 0x3f155550, 0x3f555555]
  order: [0, 1, 6, 7, 4, 5, 2, 3]
  sign_code: 8
# With 120, every magnitude but the smallest is an integer.
matmul: {sum: blocks, table_scale: 120}

rules:
  fp4.packing:
    text: >-
      Two codes share a byte. Counted through the flattened tensor, the even element is in the high
      nibble.
    cases: ["quantize:fp4:values:*", "dequantize:fp4:codes:*"]
  fp4.scale:
    text: >-
      Blocks of `block_size` elements run over the tensor in row-major order, across the ends of
      rows. A block's scale is its `amax`.
    cases: ["quantize:fp4:values:*", "quantize:fp4:strides:*"]
  fp4.codes:
    text: >-
      This is the rule of bitsandbytes' CUDA path. The thresholds are constants, and must not be
      worked out from the levels.
    steps:
      - >-
        Set `v = |x| * (1 / amax)`. If `amax > reciprocal_ceiling`, first multiply both x and amax
        by `reciprocal_prescale`, as arithmetic.reciprocal says.
      - Let n be the number of `thresholds` that are strictly below v.
      - The code is `order[n]`, with the sign that fp4.sign adds.
    differs: >-
      bitsandbytes' CUDA path takes an approximate reciprocal, and its CPU path has slightly
      different thresholds. Either can move a value next to a threshold.
    cases: ["quantize:fp4:ties:*"]
  fp4.sign:
    text: >-
      If `x < 0`, add `sign_code` to the code, even if v has underflowed to 0 or the level is 0. The
      test is on x before any prescale. Neither -0 nor a negative subnormal, which reads as -0, is
      below zero.
    differs: bitsandbytes' CPU path gives the smallest values the opposite sign.
    cases: ["quantize:fp4:extremes:*", "quantize:fp4:hazard:tiny_negative"]
  fp4.zero_block:
    text: A zero block stores the scale 0 and codes of 0, whatever the signs of its elements.
    cases: ["quantize:fp4:extremes:*"]
  fp4.tail:
    text: The last block may be short. An odd number of elements is padded with code 0.
    differs: bitsandbytes' CPU path divides by amax in a short last block.
    cases: ["quantize:fp4:tail:*", "dequantize:fp4:tail:*"]
  fp4.value:
    text: >-
      A code decodes to `table[code] * scale`. The level of code 8 is -0, as on bitsandbytes' CUDA
      path.
    differs: bitsandbytes' CPU path decodes code 8 to +0.
    cases: ["dequantize:fp4:codes:*"]
