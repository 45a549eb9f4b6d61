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
  quantize.scaled_minifloat:
    text: >-
      With T the amax of the whole tensor and L the largest level, every row's scale is
      G = T / (L * 448). A block's scale b is (amax / L) / G, clamped to 2^-6 and 448, and rounded to
      E4M3. The code is that of x * ((1 / G) / b), rounded as in quantize.minifloat. The tensor counts
      as the block of arithmetic.block_floor and arithmetic.non_finite: G is then 0 or NaN, and all
      other bytes are 0.
    cases: ["quantize:nvfp4:*"]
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
      The searches add each sum in element order, and replace a result only by a strictly
      better one. A trial's numerator is worked out as written, with 0.1 an f32. round() clamps to
      the range of the codes or sub-scales, and then applies rne(). Once the scales are rounded to
      their fields, each code is worked out anew from them, unless scale * sub_scale is 0: then it
      stays that of the best trial. A zero block is zero bytes. quantize.table_search has its own codes
      and zero block.
    differs: >-
      ggml searches otherwise when it has an importance matrix. A ggml whose compiler fused
      multiplies and adds writes other bytes in some blocks.
    cases: ["quantize:q?_k:patterns:*"]
  quantize.search_floors:
    text: >-
      In a search, an element below the search floor in magnitude, or below its encoder's own floor,
      reads as +0, and F() makes +0 of
      anything below the search's product floor. No subnormal can then reach a result. A block with
      an element above the search ceiling, whose scale could not fit, is not finite.
    differs: >-
      ggml's searches have no such floors or ceiling, so its bytes can differ in a sub-block whose
      elements are all below 2^-21, or 2^-13 in q3_k.
    cases: ["quantize:q?_k:extremes:*", "quantize:q?_k:magnitudes:*", "quantize:iq4_*:magnitudes:*"]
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
      sub_scale)). With absolute errors, w = |x| and the error is sum(w |e|).
    cases: ["quantize:q2_k:*", "quantize:q4_k:*", "quantize:q5_k:*"]
  quantize.code_search:
    text: >-
      A sub-block starts from the q, A and B of quantize.peak_search's tenth 0. Each round then takes
      its elements in order. With w = x x, A' = A - w x q and B' = B - w q q. If A' > 0, then
      q' = round(x B' / A'), A' gains w x q', and B' gains w q' q'. They replace q, A and B if q' is
      not q, B' > 0 and F(F(A' A') B) > F(F(A A) B'). At the end s = A/B, or 0 unless B > 0. The rest is
      as in quantize.peak_search, with the lowest sub-scale in place of -128. A block whose s are all
      0 is zero bytes.
    cases: ["quantize:q3_k:*"]
  quantize.table_search:
    text: >-
      nearest(v) is the code of the level that is nearest to v, and the higher of two that are as near.
      Let L be the lowest level. A sub-block's first trial has i = 1 / (-peak / L), and the others
      i = (t + L) / peak, for t from -steps to steps. With q the level of nearest(i x),
      A = sum(x x q x) and B = sum(x x q q). Trials are compared as in quantize.peak_search, and a
      sub-block of zeros has s = 0. Without sub-scales, the scale is s, and so is d. With them, the
      scale is -(the peak of s) / 32, the sub-scale is round((1 / scale) s), and d is their product,
      before the scale is rounded to its field. The code is nearest((1 / d) x). The reciprocal of 0
      counts as 0, and a zero block has the bytes that these steps give it.
    cases: ["quantize:iq4_*:*"]
