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
      The offset is the mean of the scales, without the outer blocks that hold a NaN. Those count as
      +0, and more +0 pad the scales to a power of two. Neighbours are added in pairs, and the sums
      likewise, until one is left, which is divided by f32(how many scales were kept). The offset is
      +0 if none was, if the sum overflows, or if the quotient is below the block floor.
    differs: >-
      For the offset of nested scales, bitsandbytes takes torch's mean, whose last bit varies with
      the device.
    cases: ["quantize:*:mean:*", "quantize:*:hazard:mean_order"]
