name: center
title: The offset of nested scales, and each scale less that offset

operands:
  scales: {shape: [B], dtype: float32, fill: 0}
attributes:
  format: {type: format}
results:
  centered: {shape: [B], dtype: float32}
  offset: {shape: [1], dtype: float32}

limits:
  - {size: B, most: 2**32 - 1, backends: [vulkan, kompute], reason: the count of scales is one word}

rules:
  quantize.nested_offset:
    text: >-
      The field `nested_offset` is a mean of the scales, which is added up in a fixed order. An
      outer block is a run of `outer_blocks` consecutive scales.
    steps:
      - >-
        If an outer block holds a NaN, count all of its scales as +0 in this sum. Let n be the
        number of scales in the other outer blocks.
      - Append +0 to the scales until their number is a power of two.
      - >-
        Add scale 0 to scale 1, scale 2 to scale 3, and so on. Do the same with the sums, until one
        sum s is left.
      - >-
        Set `nested_offset = s / f32(n)`. It is +0 instead if n is 0, if s is not finite, or if the
        quotient is below `block_floor`.
    differs: >-
      For the offset of nested scales, bitsandbytes takes torch's mean, whose last bit varies with
      the device.
    cases: ["quantize:*:mean:*", "quantize:*:hazard:mean_order"]
