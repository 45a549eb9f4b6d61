name: nf4
title: 4-bit NormalFloat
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
  table: [0xbf800000, 0xbf3239b1, 0xbf066b30, 0xbeca32a0, 0xbe91a24d, 0xbe3d353f, 0xbdba7871,
          0x00000000, 0x3da2faff, 0x3e24cae3, 0x3e7c04dd, 0x3ead033a, 0x3ee1a4b8, 0x3f1007ab,
          0x3f3913b3, 0x3f800000]
encoder:
  family: codebook
  thresholds: [0xbf591cd8, 0xbf1c5270, 0xbeeb8480, 0xbeadea76, 0xbe703cec, 0xbe0d38bc, 0xbd3a7871,
               0x3d22faff, 0x3df64862, 0x3e5067e0, 0x3e9582d4, 0x3ec753f9, 0x3f006d04, 0x3f248daf,
               0x3f5c89da]
matmul: {sum: blocks, table_scale: 127}

rules:
  nf4.packing:
    text: >-
      Two codes share a byte. Counted through the flattened tensor, the even element is in the high
      nibble.
    cases: ["quantize:nf4:values:*", "dequantize:nf4:codes:*"]
  nf4.scale:
    text: >-
      Blocks of `block_size` elements run over the tensor in row-major order, across the ends of
      rows. A block's scale is its `amax`.
    cases: ["quantize:nf4:values:*", "quantize:nf4:strides:*"]
  nf4.codes:
    text: >-
      This is the rule of bitsandbytes' CUDA path. The thresholds are constants, and must not be
      worked out from the levels.
    steps:
      - >-
        Set `v = x * (1 / amax)`. If `amax > reciprocal_ceiling`, first multiply both x and amax by
        `reciprocal_prescale`, as arithmetic.reciprocal says.
      - >-
        The code is the number of `thresholds` that are strictly below v. So a v that equals a
        threshold takes the lower code.
    differs: >-
      bitsandbytes' CUDA path takes an approximate reciprocal, which can move a value next to a
      threshold.
    cases: ["quantize:nf4:ties:*"]
  nf4.zero_block:
    text: A zero block stores the scale 0 and codes of 7, which is the code of the level 0.
    differs: >-
      bitsandbytes' CUDA path writes code 0 in a zero block, which does not decode to zero once the
      scales are themselves quantized.
    cases: ["quantize:nf4:extremes:*"]
  nf4.tail:
    text: The last block may be short. An odd number of elements is padded with code 7.
    differs: >-
      bitsandbytes' CPU path divides by amax in a short last block, which can move a value next to a
      threshold.
    cases: ["quantize:nf4:tail:*", "dequantize:nf4:tail:*"]
  nf4.value:
    text: A code decodes to `table[code] * scale`.
    cases: ["dequantize:nf4:codes:*"]
