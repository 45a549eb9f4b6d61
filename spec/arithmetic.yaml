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

rules:
  arithmetic.steps:
    text: >-
      Each float step is one IEEE f32 operation, rounded to nearest even, in the order written.
      Nothing is fused, no division is approximate and no factor moves across a step. Integer sums
      may run in any order. rne() rounds to the nearest integer, ties to even.
    cases: ["matmul:*:shape:*", "quantize:*:ties:*", "quantize:int4_group:hazard:exact_division"]
  arithmetic.subnormals:
    text: >-
      A subnormal f32 or bf16 input reads as a zero of the same sign, and a subnormal f32 result is
      written as one. f16 subnormals are kept. The floors keep every other subnormal from reaching a
      result, so it does not matter whether or when a device flushes them. A scalar argument is
      rounded to f32, and reads as +0 if that is zero or subnormal.
    cases: ["quantize:*:extremes:*", "matmul:*:extremes:*", "matmul:*:hazard:subnormal_bias*"]
  arithmetic.block_floor:
    text: >-
      amax is the largest magnitude of a block. A block whose amax is below the block floor is a
      zero block, which decodes to zeros.
    differs: >-
      The home libraries have no block floor, so they encode a block of tiny values where ours is a
      zero block.
    cases: ["quantize:*:extremes:*", "quantize:*:hazard:tiny_block"]
  arithmetic.scale_floor:
    text: >-
      A stored scale below the scale floor in magnitude reads as a zero of the same sign. A format's
      decoder may raise the floor.
    cases: ["dequantize:*:scales:*"]
  arithmetic.reciprocal:
    text: >-
      Where an encoder takes 1/amax and amax is above the reciprocal ceiling, the block and amax are
      first multiplied by the prescale, so that the reciprocal is normal. The stored scale is not.
    cases: ["quantize:*:extremes:*", "quantize:*:hazard:largest_block"]
  arithmetic.non_finite:
    text: >-
      A block that holds a NaN or an infinity, or whose scale overflows its field, stores NaN in its
      float fields and 0 in its integer fields, the codes included. It decodes to NaN and changes no
      other block. A stored scale that is not finite reads as NaN.
    differs: The home libraries' own paths disagree on a block with a NaN or an infinity.
    cases: ["quantize:*:extremes:*", "dequantize:*:scales:*", "quantize:*:hazard:one_nan"]
  arithmetic.nan:
    text: Every NaN that is written has the one bit pattern of its dtype.
    cases: ["dequantize:*:scales:*", "matmul:*:extremes:*"]
  arithmetic.output:
    text: >-
      A float result is computed in f32 and rounded once to the output dtype, to nearest even.
      It overflows to infinity. A rounded scale can so carry f16's largest values past its range.
    cases: ["dequantize:*:scales:*", "matmul:*:extremes:*", "matmul:*:dtypes:*",
            "matmul:*:hazard:large_activations"]
  arithmetic.exp2:
    text: >-
      No device's own exponential is used. For z from -125 to 125, exp2(z) = P(z - n) * 2^n, where
      n = rne(z) and P is the exp2 polynomial. A polynomial is evaluated by Horner's rule: start with
      the first coefficient, and for each further one, multiply by the argument and then add it.
    cases: ["nn:silu_mul:*", "nn:log_softmax:tail:*"]
  arithmetic.log:
    text: >-
      For a normal s above 0, write s = m * 2^e with root_half <= m < 2 * root_half. With
      t = (m - 1) / (m + 1) and Q the log polynomial, log(s) = f32(e) * ln_2 + t * Q(t * t).
    cases: ["nn:log_softmax:tail:*"]
  memory.extent:
    text: >-
      No load or store leaves the extent of its buffer, at any size. Every element of an output is
      written, and its earlier content has no effect. An operand is changed only if the operation
      says that it mutates it. A masked load gives the operand's fill.
    cases: ["*:tail:*", "matmul:*:shape:*", "*:empty:*"]
  memory.strides:
    text: >-
      Float operands have any strides, zero included, and no buffer is aligned beyond its element.
      The result is that of a dense copy.
    cases: ["*:strides:*"]
  memory.any_call:
    text: These rules hold together, for any parameters, shapes, dtypes, strides and values.
    cases: ["*:random:*"]
  memory.offsets:
    text: >-
      Offsets are right past 2^31 elements, and grids past 65,535 workgroups. A tensor has fewer
      elements than the elems limit.
    cases: ["*:huge:*"]
  memory.stream:
    text: Work is queued on the caller's current stream and can be captured in a graph.
    cases: ["*:stream:*"]
