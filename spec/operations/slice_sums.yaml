name: slice_sums
title: The unadded sums of some slices of a matmul
function: slice_sums
inherits: matmul

operands:
  w: {shape: [N, K], forms: [prepared], fill: 0}
  x: {shape: [..., K], dtype: floats, forms: [array, planes], fill: 0}
attributes:
  # Kernels find a slice's first column in 32 bits.
  k: {type: int, least: 0, most: 1073741824}
  slices: {type: range}
results:
  out: {shape: [..., len(slices), N], dtype: float32}

rules:
  matmul.slice_sums:
    text: >-
      Given only the columns of some consecutive slices of K, slice_sums gives those slices' f32 sums
      unadded, as M x slices x N. A weight that is summed by whole rows, has g_idx, or has blocks
      that cross rows is refused.
    cases: ["matmul:*:slice_sums:*", "matmul:*:refused:cut"]
