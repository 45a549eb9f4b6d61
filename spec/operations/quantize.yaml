name: quantize
title: Floats to a format's planes
function: quantize

operands:
  x: {shape: [...], dtype: floats, strided: true, fill: 0}
attributes:
  format: {type: format}
results:
  out: {shape: [...], forms: [planes]}

rules:
  quantize.fill:
    text: An element past the end of a row or tensor reads as 0, which changes no block's range.
    cases: ["quantize:*:tail:*", "quantize:*:hazard:short_last_block"]
  quantize.transpose:
    text: Quantizing a transposed view gives the planes of its dense copy.
    cases: ["quantize:*:strides:*view=transposed*"]
  quantize.nested:
    text: >-
      With nested=True, the codes are the same. The scales, less their offset, are then quantized to
      the format's nesting: its codes take their place, and its scales are the nested scales. So an
      outer block with one NaN scale stores a NaN and zero codes for its scales, and all of it
      decodes to NaN.
    cases: ["quantize:*nested=True*", "quantize:*:hazard:one_nan_nested"]
  quantize.minifloat:
    text: >-
      x / scale, with the stored scale, is clamped to the largest level and rounded once to the
      nearest level, ties to the even code. The sign bit is that of x, even for a zero.
    cases: ["quantize:mxfp4:ties:*", "quantize:fp8_block:ties:*"]
  quantize.peak:
    text: >-
      The peak is the first element of the largest magnitude, with its sign. With Z the format's
      offset, the step is peak / -Z, the scale is the step rounded to its field, and the code is
      min(trunc(x * (1/step) + (Z + 1/2)), the largest code). A zero block has scale -0 and code Z.
    differs: A ggml whose compiler fused multiplies and adds can write other bytes.
    cases: ["quantize:q4_0:*", "quantize:q5_0:*"]
  quantize.min_max:
    text: >-
      low is the first of the lowest elements, which decides the sign of a zero, and high is the
      highest. With Q the largest code, the step is (high - low) / Q, and the code is
      min(trunc((x - low) * (1/step) + 1/2), Q). The scale and the minimum are the step and low,
      rounded to their fields, and a block is not finite if either overflows. A zero block, and one
      whose high - low is below the block floor, has scale 0 and code 0, and keeps its minimum.
    differs: A ggml whose compiler fused multiplies and adds can write other bytes.
    cases: ["quantize:q4_1:*", "quantize:q5_1:*"]
  quantize.search:
    text: >-
      The two searches add each sum in element order, and replace a result only by a strictly
      better one. A trial's numerator is worked out as written, with 0.1 an f32. round() clamps to
      the range of the codes or sub-scales, and then applies rne(). Once the scales are rounded to
      their fields, each code is worked out anew from them, unless scale * sub_scale is 0: then it
      stays that of the best trial. A zero block is zero bytes.
    differs: >-
      ggml searches otherwise when it has an importance matrix. A ggml whose compiler fused
      multiplies and adds writes other bytes in some blocks.
    cases: ["quantize:q?_k:patterns:*"]
  quantize.search_floors:
    text: >-
      In a search, an element below the search floor in magnitude reads as +0, and F() makes +0 of
      anything below the search's product floor. No subnormal can then reach a result. A block with
      an element above the search ceiling, whose scale could not fit, is not finite.
    differs: >-
      ggml's searches have no such floors or ceiling, so its bytes can differ in a sub-block whose
      elements are all below 2^-21.
    cases: ["quantize:q?_k:extremes:*", "quantize:q?_k:magnitudes:*"]
  quantize.peak_search:
    text: >-
      For each sub-block and each tenth t, 0 first and then the others in order, q = round(x *
      (-(Z + 0.1 t) / peak)), A = sum(x x x q) and B = sum(x x q q). A trial is better if F(A A) >
      F(best B), and then s = A/B and best = s A. A sub-block of zeros has s = 0 and code 0. With m
      = -128 / (the peak of s), the scale is 1/m and the sub-scale round(m s). The code is
      round(x / (scale * sub_scale)) + Z.
    cases: ["quantize:q6_k:*"]
  quantize.range_search:
    text: >-
      A sub-block has weights w = sqrt(sum(x x) / n) + |x|, low = min(0, min x) and high = max x.
      With Q the largest code, it starts from i = Q / (high - low), s = 1/i and q = round(i (x -
      low)). Its error is sum(w (e e)), where e = s q + low - x reads as 0 below the search floor.
      Trial t, from 0, takes i = (first_tenth/10 + 0.1 t + Q) / (high - low), and fits s and low to its q by
      weighted least squares, as reference/search.py writes it out; a low above 0 becomes 0. A better
      trial's low is used by those after it. While |high - low| is below the search floor there is no
      trial, and at the start that means s = 0 and q = 0. With S the largest sub-scale, the scale is
      max(s) / S and the sub-scale round((S / max(s)) s), or 0 unless max(s) > 0. The minimum and
      sub-minimum come from -low likewise. The code is round((x + minimum * sub_minimum) / (scale *
      sub_scale)).
    cases: ["quantize:q4_k:*", "quantize:q5_k:*"]
