# What holds for every format and operation. Floors are powers of two, given by their exponent.

block_floor_log2: -100
scale_floor_log2: -110
reciprocal_ceiling_log2: 126
reciprocal_prescale_log2: -2
search_floor_log2: -40
search_product_floor_log2: -120
search_ceiling_log2: 30
elems_limit_log2: 60
workspace_fill: 0
nan_bits: {float32: 0x7fc00000, float16: 0x7e00, bfloat16: 0x7fc0}
# As f32 bit patterns. A polynomial's coefficients start with that of the highest power.
log2_e: 0x3fb8aa3b
ln_2: 0x3f317218
root_half: 0x3f3504f3
exp2_polynomial: [0x3aaddd0a, 0x3c1e7544, 0x3d635ba9, 0x3e75fcde, 0x3f317215, 0x3f800000]
log_polynomial: [0x3e638e39, 0x3e924925, 0x3ecccccd, 0x3f2aaaab, 0x40000000]

meanings:
  block_floor: A block with a smaller amax is a zero block.
  scale_floor: A stored scale of a smaller magnitude reads as zero.
  reciprocal_ceiling: A block with a larger amax is scaled down before its reciprocal is taken.
  reciprocal_prescale: What such a block is multiplied by.
  search_floor: In a search, an error or a range of a smaller magnitude counts as zero.
  search_product_floor: In a search, a product of a smaller magnitude counts as zero.
  search_ceiling: In a search, a block with a larger amax is not finite.
  elems_limit: A tensor has fewer elements than this.
  workspace_fill: What a masked load from a backend's workspace gives.
  nan_bits: The one NaN that is written in each dtype.
  log2_e: The logarithm of e to the base 2.
  ln_2: The natural logarithm of 2.
  root_half: The square root of 1/2.
  exp2_polynomial: The coefficients of the exponential, from the highest power down.
  log_polynomial: The coefficients of the logarithm, from the highest power down.

notation:
  f32(v), f16(v), f64(v): v rounded to the nearest value of that type, with ties to even.
  rne(v): The integer nearest to v, with ties to even.
  trunc(v), ceil(v): v rounded to an integer toward zero, and upward.
  min(a, b), max(a, b): The lower and the higher. With one argument, of all its elements.
  clamp(v, a, b): The same as `min(max(v, a), b)`.
  "|v|": The magnitude of v.
  sqrt(v): The square root, correctly rounded.
  floored(v, a): +0 if `|v| < a`, and otherwise v. A NaN stays a NaN.
  amax: The largest magnitude among the elements of a block, or of whatever else a rule names.
  peak(v): The first of the elements of v that have the largest magnitude, with its sign.
  sum(v): >-
    The sum over the elements. A sum of floats starts as its first term, and adds the others one at
    a time in the order of the elements. A sum of integers is exact.
  dot(a, b): The exact sum of the products of two vectors of integers.
  a // b, a % b: The quotient of two integers rounded down, and the remainder that goes with it.
  ceil_div(a, b): The quotient of two integers rounded up.
  a >> n: The same as `a // 2^n`, so the shift of a negative integer rounds down.
  a | b, xor(a, b): The bitwise or, and the bitwise exclusive or.
  a^n: a to the power n.
  exp2(z), log(s): The functions of arithmetic.exp2 and arithmetic.log.

rules:
  arithmetic.steps:
    text: >-
      Each float operation in a formula is one IEEE f32 operation, rounded to nearest even, unless
      the rule names another type. Parentheses come first, then * and /, then + and -, and
      operations of equal rank go from left to right. So `a * b * c` is `(a * b) * c`. No
      multiplication is fused with an addition, no division is approximate, and no formula may be
      rearranged.

      Operations on integers alone are exact, so a sum of integers may run in any order. Where an
      integer meets a float, it is first converted to f32. The sign / always divides floats. A
      comparison with a NaN is false, and a 0 without a sign is +0.

      A letter such as q or F keeps its meaning only within one procedure, whose rules refer to one
      another. A field of several bytes is little-endian.
    cases: ["matmul:*:shape:*", "quantize:*:ties:*", "quantize:int4_group:hazard:exact_division"]
  arithmetic.subnormals:
    text: >-
      Every float input is first converted to f32. A subnormal f32 or bf16 input reads as a zero of
      the same sign, and a subnormal f32 result is written as such a zero. f16 subnormals are kept,
      when read and when written. A scalar argument is rounded to f32, and reads as +0 if that is
      zero or subnormal.

      The floors in the rules keep every other subnormal from reaching a result. So it does not
      matter whether or when a device flushes a subnormal in the middle of a formula.
    cases: ["quantize:*:extremes:*", "matmul:*:extremes:*", "matmul:*:hazard:subnormal_bias*"]
  arithmetic.block_floor:
    text: >-
      A block is a zero block if `amax < block_floor`. It decodes to zeros, and each format's page
      says what it stores.
    differs: >-
      The home libraries have no such floor, so they encode a block of tiny values where ours is a
      zero block.
    cases: ["quantize:*:extremes:*", "quantize:*:hazard:tiny_block"]
  arithmetic.scale_floor:
    text: >-
      A stored scale or minimum is converted to f32 when it is read. If its magnitude is below
      `scale_floor`, it reads as a zero of the same sign. If it is a NaN or an infinity, it reads as
      NaN. The format `dynamic8` has a higher floor of its own.
    cases: ["dequantize:*:scales:*"]
  arithmetic.reciprocal:
    text: >-
      This rule applies to an encoder whose formula has `1 / amax`. If `amax > reciprocal_ceiling`,
      the formula takes `x * reciprocal_prescale` in place of x and `amax * reciprocal_prescale` in
      place of amax, so that the reciprocal is not subnormal. The scale that is stored is still the
      original amax.
    cases: ["quantize:*:extremes:*", "quantize:*:hazard:largest_block"]
  arithmetic.non_finite:
    text: >-
      A block is not finite if it holds a NaN or an infinity, or if its scale or minimum is not
      finite once it is rounded to the dtype of its field. Such a block stores NaN in its float
      fields and 0 in its integer fields, the codes included. It decodes to NaN and changes no other
      block.
    differs: The home libraries' own paths disagree on a block with a NaN or an infinity.
    cases: ["quantize:*:extremes:*", "dequantize:*:scales:*", "quantize:*:hazard:one_nan"]
  arithmetic.nan:
    text: Every NaN that is written has the bit pattern that `nan_bits` gives for its dtype.
    cases: ["dequantize:*:scales:*", "matmul:*:extremes:*"]
  arithmetic.output:
    text: >-
      A float result is computed in f32 and rounded once to the output dtype, to nearest even. A
      result beyond the range of that dtype becomes an infinity. This can happen when f16's largest
      values are quantized and decoded, because the scale is rounded.
    cases: ["dequantize:*:scales:*", "matmul:*:extremes:*", "matmul:*:dtypes:*",
            "matmul:*:hazard:large_activations"]
  arithmetic.exp2:
    text: >-
      No device's own exponential is used. For z from -125 to 125, `exp2(z)` is the result of these
      steps.
    steps:
      - Split z into `n = rne(z)` and `f = z - n`.
      - >-
        Start with p as the first coefficient of `exp2_polynomial`. For each further coefficient c
        in order, set `p = p * f + c`. This is Horner's rule, with two roundings for each
        coefficient.
      - The result is `p * 2^n`, which is exact.
    cases: ["nn:silu_mul:*", "nn:log_softmax:tail:*"]
  arithmetic.log:
    text: >-
      No device's own logarithm is used. For a positive f32 s that is not subnormal, `log(s)` is the
      result of these steps.
    steps:
      - >-
        Find the integer e and the f32 m for which `s = m * 2^e` and
        `root_half <= m < 2 * root_half`.
      - Set `t = (m - 1) / (m + 1)` and `u = t * t`.
      - >-
        Start with p as the first coefficient of `log_polynomial`. For each further coefficient c in
        order, set `p = p * u + c`.
      - The result is `f32(e) * ln_2 + t * p`.
    cases: ["nn:log_softmax:tail:*"]
  memory.extent:
    text: >-
      No load or store leaves the extent of its buffer, at any size. Every element of an output is
      written, and its earlier content has no effect. An operand is changed only if the operation's
      page says so. A load that is masked because it would leave the buffer gives the value in the
      operation's signature, or `workspace_fill` in a workspace.
    cases: ["*:tail:*", "matmul:*:shape:*", "*:empty:*"]
  memory.strides:
    text: >-
      A float operand may have any strides, zero included, and the result is that of a dense copy. A
      caller's buffer need not be aligned beyond its element.
    cases: ["*:strides:*"]
  memory.any_call:
    text: All the rules hold together, for any parameters, shapes, dtypes, strides and values.
    cases: ["*:random:*"]
  memory.offsets:
    text: >-
      Results are right for tensors of more than 2^31 elements, and for grids of more than 65,535
      workgroups. A tensor has fewer than `elems_limit` elements.
    cases: ["*:huge:*"]
  memory.stream:
    text: Work is queued on the caller's current stream and can be captured in a graph.
    cases: ["*:stream:*"]
