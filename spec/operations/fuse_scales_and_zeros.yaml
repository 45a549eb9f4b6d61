name: fuse_scales_and_zeros
title: Scales and zero points as f16 pairs
function: cast.fuse_scales_and_zeros

operands:
  scales: {shape: [..., C], dtype: float16, scalar: true, fill: 0}
  zeros: {shape: [..., C], dtype: [float16, uint8], scalar: true, optional: true, fill: 0}
results:
  out: {shape: [..., 2 * C], dtype: float16}

rules:
  fuse_scales_and_zeros.value:
    text: >-
      A scale s and its zero point z become the pair `(s, -z * s)`. The product is worked out in f32
      and rounded once to f16. Without `zeros`, z is +0, which gives -0 for a positive s, as in
      LMDeploy. A NaN is written as arithmetic.nan says.
    cases: ["cast:fuse_scales_and_zeros:values:*", "cast:fuse_scales_and_zeros:known:*"]
  fuse_scales_and_zeros.tail:
    text: Every pair is written, whatever their number.
    differs: LMDeploy ignores the last n % 4 pairs.
    cases: ["cast:fuse_scales_and_zeros:tail:*"]
