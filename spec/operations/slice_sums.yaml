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
      The attribute `k` is the K of a whole matmul, and `slices` is a range of the slices of
      matmul.order. The operands hold only the columns of those slices. For each row of x, the
      result has each slice's f32 sum, as step 2 of that rule leaves it. A weight is refused if it
      is summed by whole rows, has a `g_idx`, or has blocks that cross its rows.
    cases: ["matmul:*:slice_sums:*", "matmul:*:refused:cut"]
