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
  quantize.blocks:
    text: Every encoder takes these steps. In the formulas, x is an element of the block at hand.
    steps:
      - >-
        Convert the input to f32 as arithmetic.subnormals says, and cut it into the format's blocks.
        Then take each block on its own, and find its `amax`.
      - If the block holds a NaN or an infinity, store it as arithmetic.non_finite says.
      - >-
        Otherwise, if `amax < block_floor`, the block is a zero block, and the format's rules say
        what it stores. The searches and quantize.min_max have steps that cover this case.
      - >-
        Otherwise, work out the fields by the format's own rules, and round each float field to its
        dtype, to nearest even. If the scale or the minimum is then not finite, store the block as
        arithmetic.non_finite says instead.
      - >-
        Pack the fields into the planes as the format's bit layout shows. A code that only pads a
        byte or a block has the value that the format gives it, even after a block that is not
        finite.
    cases: ["quantize:*:tail:*"]
  quantize.fill:
    text: >-
      In a short last block, an element past the end of the row or the tensor reads as 0. That
      changes no block's scale.
    cases: ["quantize:*:tail:*", "quantize:*:hazard:short_last_block"]
  quantize.transpose:
    text: Quantizing a transposed view gives the planes of its dense copy.
    cases: ["quantize:*:strides:*view=transposed*"]
  quantize.nested:
    text: >-
      With `nested=True`, the scales are themselves quantized. An outer block is a run of
      `outer_blocks` consecutive scales, and the last one may be short. An outer block that has a
      NaN among its scales stores a NaN `nested_scale` and scale codes of 0, so all its elements
      decode to NaN. The test vectors of `dynamic8` check ties in step 3, which those of nested
      tensors do not reach.
    steps:
      - >-
        Quantize the tensor as with `nested=False`. Its codes are final, and its scales are a vector
        of f32.
      - Work out `nested_offset` from those scales, by quantize.nested_offset.
      - >-
        Subtract `nested_offset` from each scale, and quantize the differences to `dynamic8` with
        blocks of `outer_blocks`.
      - >-
        Store the codes of that result in the field `scale`, and its scales in the field
        `nested_scale`.
    cases: ["quantize:*nested=True*", "quantize:*:hazard:one_nan_nested"]
  quantize.minifloat:
    text: An element is rounded to a small float format, whose levels are in `table`.
    steps:
      - Set `v = x / scale`, with the scale that is stored.
      - >-
        Among the codes below `sign_code` whose levels are finite, take the one whose level is
        nearest to `|v|`. A tie goes to the even code, and anything above `largest_level` takes the
        code of that level.
      - Add `sign_code` if the sign bit of x is set, even if x is a zero or rounds to one.
    cases: ["quantize:mxfp4:ties:*", "quantize:fp8_block:ties:*"]
  quantize.scaled_minifloat:
    text: >-
      The whole tensor has one f32 scale G, and each block has an E4M3 scale under it. E4M3 is the
      format whose levels are on the page of `fp8_block`. These steps replace the tests that
      quantize.blocks makes of each block.
    steps:
      - >-
        Let T be the amax of the whole tensor. If the tensor holds a NaN or an infinity, G is NaN.
        If `T < block_floor`, G is 0. In both cases every code and every block's scale is the byte
        0, and only step 5 remains.
      - Set `G = T / (largest_level * 448)`.
      - >-
        For each block, round `clamp(amax / largest_level / G, 2^-6, 448)` to the nearest E4M3 level
        b, with ties to the even code. The field `scale` holds the code of b.
      - >-
        For each element, set `v = x * (1 / G / b)`, and find its code by steps 2 and 3 of
        quantize.minifloat.
      - Store G in the field `row_scale` of every row.
    cases: ["quantize:nvfp4:*"]
  quantize.peak:
    text: >-
      The element of the largest magnitude gets code 0. A zero block stores the scale -0, and
      `code_offset` as every code.
    steps:
      - Set `step = peak(x) / -code_offset`. The stored scale is `f16(step)`.
      - >-
        Set `code = min(trunc(x * (1 / step) + (code_offset + 0.5)), largest_code)`. This uses the
        step before it is rounded to f16.
    differs: A ggml whose compiler fused multiplies and adds can write other bytes.
    cases: ["quantize:q4_0:*", "quantize:q5_0:*"]
  quantize.min_max:
    text: >-
      The codes divide the range of the block into equal steps. A zero block takes the same steps.
    steps:
      - >-
        Set `low = min(x)` and `high = max(x)`. If the lowest value is zero and both +0 and -0
        occur, low is the one that comes first. The stored minimum is `f16(low)`.
      - >-
        If the block is a zero block, or if `high - low < block_floor`, the scale and all codes are
        0, and the block is done.
      - Set `step = (high - low) / largest_code`. The stored scale is `f16(step)`.
      - >-
        Set `code = min(trunc((x - low) * (1 / step) + 0.5), largest_code)`. This uses low and the
        step before they are rounded to f16.
    differs: A ggml whose compiler fused multiplies and adds can write other bytes.
    cases: ["quantize:q4_1:*", "quantize:q5_1:*"]
  quantize.search:
    text: >-
      The encoders of ggml's K-quants and I-quants try several scales for each sub-block, and keep
      the best. In their steps, x, q, w and e have a value for each element of the sub-block. The
      other variables have one value for the sub-block or, where a step says so, for the block.

      Every variable is an f32, and so are the levels q, although their values are whole numbers.
      Each `sum()` starts as the term of the sub-block's first element, and adds the others one at a
      time in order. Products go from left to right, so `sum(w * q * x)` adds the terms
      `(w * q) * x`.

      A zero block stores what the steps give for elements of +0, which in the K-quants is all bytes
      0. Its elements are all below `element_floor`, so a kernel needs no separate test for it.
    differs: >-
      ggml searches otherwise when it has an importance matrix. A ggml whose compiler fused
      multiplies and adds writes other bytes in some blocks.
    cases: ["quantize:q?_k:patterns:*", "quantize:iq4_*:*"]
  quantize.search_floors:
    text: >-
      These floors keep subnormals out of every search. In the steps of a search, `F(v)` is short
      for `floored(v, search_product_floor)`.
    steps:
      - >-
        If `amax > search_ceiling`, the block's scale could not fit its field. There is no search,
        and the block is stored as arithmetic.non_finite says.
      - >-
        Otherwise, replace each element x with `floored(x, element_floor)` before the search starts.
        That also turns -0 into +0.
    differs: >-
      ggml's searches have no such floors or ceiling, so its bytes can differ in a sub-block whose
      elements are all below 2^-21, or 2^-13 in q3_k.
    cases: ["quantize:q?_k:extremes:*", "quantize:q?_k:magnitudes:*", "quantize:iq4_*:magnitudes:*"]
  quantize.peak_search:
    text: >-
      This search finds a scale s and the levels q for each sub-block. quantize.peak_scales then
      makes the fields from them. Steps 2 to 4 are one trial. The first trial has `t = 0`, and the
      others take each integer t from `first_tenth` up to `last_tenth`, without 0.
    steps:
      - If every x of the sub-block is 0, set `s = 0` and make no trial.
      - Set `inverse = -(code_offset + tenth * t) / peak(x)`.
      - >-
        Set `q' = rne(clamp(inverse * x, -code_offset, largest_code - code_offset))`, and then
        `A = sum(x * x * x * q')` and `B = sum(x * x * q' * q')`.
      - >-
        In the first trial, and in a later one if `F(A * A) > F(best * B)`, set `q = q'`,
        `s = A / B` and then `best = s * A`.
    cases: ["quantize:q6_k:*"]
  quantize.code_search:
    text: >-
      This search finds a scale s and the levels q for each sub-block, by changing one level at a
      time. quantize.peak_scales then makes the fields from them. A round takes steps 4 to 6 for
      each element of the sub-block in order, and there are `search_rounds` rounds. In those steps,
      x and q belong to that one element.
    steps:
      - If every x of the sub-block is 0, set `s = 0` and skip the other steps.
      - >-
        Set `inverse = -code_offset / peak(x)` and
        `q = rne(clamp(inverse * x, -code_offset, largest_code - code_offset))`.
      - Set `A = sum(x * x * x * q)` and `B = sum(x * x * q * q)`.
      - >-
        Set `w = x * x`, `A' = A - w * x * q` and `B' = B - w * q * q`. Unless `A' > 0`, go on to
        the next element.
      - >-
        Set `q' = rne(clamp(x * B' / A', -code_offset, largest_code - code_offset))`. Then set
        `A' = A' + w * x * q'` and `B' = B' + w * q' * q'`.
      - >-
        If q' is not q, and `B' > 0`, and `F(F(A' * A') * B) > F(F(A * A) * B')`, set `q = q'`,
        `A = A'` and `B = B'`.
      - After the last round, set `s = A / B` if `B > 0`, and otherwise `s = 0`.
    cases: ["quantize:q3_k:*"]
  quantize.peak_scales:
    text: >-
      These steps make a block's fields from the scale s and the levels q that its search found for
      each sub-block.
    steps:
      - >-
        Set `top = peak(s)`, over the block's sub-blocks. If top is 0, the stored scale and every
        stored `sub_scale` are 0, each sub-block has `d = 0`, and the next step is step 4.
      - Set `m = lowest_sub_scale / top` and `scale = f16(1 / m)`.
      - >-
        For each sub-block, set `n = rne(clamp(m * s, lowest_sub_scale, highest_sub_scale))`, and
        store `sub_scale = n + sub_scale_offset`. Set `d = f32(scale) * n`.
      - >-
        In each sub-block whose d is not 0, replace the levels with
        `q = rne(clamp(x / d, -code_offset, largest_code - code_offset))`. The others keep the
        levels of the search.
      - Store `code = q + code_offset`. But in a sub-block whose x are all 0, every code is 0.
    cases: ["quantize:q6_k:*", "quantize:q3_k:*"]
  quantize.range_search:
    text: >-
      This search fits each sub-block with `s * q + low` by weighted least squares. Steps 1 to 9 are
      taken for each sub-block, and steps 10 to 12 then make the block's fields. Steps 5 to 9 are
      one trial, and t counts the trials from 0 to `last_tenth - first_tenth`. The format's own rule
      says whether its errors are squared or absolute.
    steps:
      - >-
        Give each element a weight. With squared errors,
        `w = sqrt(sum(x * x) / sub_block_elems) + |x|`. With absolute errors, `w = |x|`. Set
        `sum_w = sum(w)` and `sum_wx = sum(w * x)`.
      - >-
        Set `low = min(min(x), 0)` and `high = max(x)`. If `high - low < search_floor`, set `s = 0`
        and every `q = 0`, keep low, and skip steps 3 to 9.
      - >-
        Set `inverse = largest_code / (high - low)`, `s = 1 / inverse` and
        `q = rne(clamp(inverse * (x - low), 0, largest_code))`.
      - >-
        Set `e = floored(s * q + low - x, search_floor)`. With squared errors,
        `error = sum(w * (e * e))`. With absolute errors, `error = sum(w * |e|)`.
      - >-
        Start trial t, with the value that low has now, which an earlier trial may have changed. If
        `|high - low| < search_floor`, skip the trial. Otherwise set
        `inverse = (first_trial + tenth * t + largest_code) / (high - low)` and
        `q' = rne(clamp(inverse * (x - low), 0, largest_code))`.
      - >-
        Set `sum_wq = sum(w * q')`, `sum_wqq = sum(w * q' * q')`, `sum_wqx = sum(w * q' * x)` and
        `D = sum_w * sum_wqq - sum_wq * sum_wq`. Unless `D > 0`, go on to the next trial.
      - >-
        Set `s' = F(F(F(sum_w * sum_wqx) - F(sum_wx * sum_wq)) / D)` and
        `low' = F(F(F(sum_wqq * sum_wx) - F(sum_wq * sum_wqx)) / D)`.
      - If `low' > 0`, set `low' = 0` and `s' = F(sum_wqx / sum_wqq)`.
      - >-
        Work out `error'` as in step 4, from s', q' and low'. If `error' < error`, set `s = s'`,
        `q = q'`, `low = low'` and `error = error'`.
      - >-
        Set `top = max(s)`, over the block's sub-blocks. If `top > 0`, store
        `scale = f16(top / highest_sub_scale)` and, for each sub-block, `sub_scale =
        rne(clamp(highest_sub_scale / top * s, 0,
        highest_sub_scale))`. Otherwise the scale and every `sub_scale` are 0.
      - >-
        Take step 10 again with `-low` in place of s. That gives the fields `minimum` and
        `sub_minimum`.
      - >-
        For each sub-block, set `d = f32(scale) * sub_scale` and `m = f32(minimum) * sub_minimum`.
        If d is 0, its codes are its q. Otherwise `code = rne(clamp((x + m) / d, 0, largest_code))`.
    cases: ["quantize:q2_k:*", "quantize:q4_k:*", "quantize:q5_k:*"]
  quantize.table_search:
    text: >-
      This search finds a scale s for each sub-block of a format whose levels are in `table`. The
      format's own rule then makes the fields from them. Steps 2 to 4 are one trial.

      Let `nearest(v)` be the number of midpoints `(table[i] + table[i + 1]) / 2` that are at most
      v. That is the code of the level nearest to v, and the higher code in a tie. Let
      `reciprocal(v)` be `1 / v`, or 0 if v is 0.
    steps:
      - If every x of the sub-block is 0, set `s = 0` and make no trial.
      - >-
        The first trial has `inverse = 1 / (-peak(x) / table[0])`. The others have
        `inverse = (t + table[0]) / peak(x)`, for each integer t from `-search_steps` up to
        `search_steps`, 0 included.
      - >-
        Set `q = table[nearest(inverse * x)]`, `A = sum(x * x * q * x)` and
        `B = sum(x * x * q * q)`.
      - >-
        In the first trial, and in a later one if `F(A * A) > F(best * B)`, set `s = A / B` and then
        `best = s * A`.
    cases: ["quantize:iq4_*:*"]
