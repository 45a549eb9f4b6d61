name: matmul
title: x @ W.T + bias, on integers

buffers:
  x.codes: {extent: "M rows of K codes, without their padding", fill: 0}
  x.scales: {extent: "one scale or sum per block of each of M rows", fill: 0}
  weight: {extent: "the planes or prepared buffers of an N x K weight", fill: 0}
  bias: {extent: "N elements", fill: 0}
  workspace: {extent: "the shapes that the backend declares, dense", fill: 0}
  out: {extent: "M x N elements, dense"}

constants:
  block_activation: q8_act
  unit_elems: 256
  slices: 8
  factor_floor_log2: -50
  whole_row_max_k: 131071

rules:
  matmul.activations:
    text: >-
      For a weight summed by blocks, x is quantized to q8_act. Its block is the weight's sub-block
      or block, clamped to the sizes that q8_act has. A quantized x with another block is refused.
    differs: >-
      The home libraries keep x in floats, or quantize it and add in an order of their own, so a
      matmul by blocks does not give their bits.
    cases: ["matmul:*:quantized_x:*", "matmul:*:refused:activation"]
  matmul.term:
    text: >-
      A term is the overlap of one weight (sub-)block and one activation block:
      f32(sum of qw * qx) * (dw * dx). qw is the code less any zero point or offset,
      dw is scale * sub_scale, and dx is the activation's scale. The integer sum stays below 2^22.
    cases: ["matmul:*:shape:*", "matmul:*:hazard:scale_per_group", "matmul:*:hazard:k_tail*"]
  matmul.table:
    text: >-
      A format with a table has qw = rne(table[code] * T) and dw = scale * f32(1/T), where T is its
      table scale.
    cases: ["matmul:nf4:shape:*", "matmul:fp4:shape:*", "matmul:mxfp4:shape:*"]
  matmul.minimum:
    text: >-
      With a minimum, mw = minimum * sub_minimum, and mw * (the activation's sum) is subtracted from
      the term before the term is added. Without one, the activation's sum is not read.
    cases: ["matmul:q4_k:shape:*", "matmul:*:extremes:*"]
  matmul.overlap:
    text: >-
      Where blocks cross rows or sub-blocks are short, an activation block may overlap two of them,
      and makes a term with each, in order. What lies past K makes no term, so not even a NaN there contributes.
    cases: ["matmul:nf4:shape:*", "matmul:q6_k:shape:*", "matmul:*:hazard:nan_in_next_row", "matmul:*:quantized_x:*"]
  matmul.floor:
    text: >-
      A dw, dx, sum or absmax below the factor floor in magnitude reads as +0, and one that is not
      finite as NaN. No subnormal can then arise before the bias.
    cases: ["matmul:*:extremes:*"]
  matmul.order:
    text: >-
      K is U units, the last possibly short, and slice i starts at unit floor(i*U/slices). A slice
      adds its terms in order, from +0. The slices are added in order, then the bias, and the result
      is rounded once. The order depends on K alone.
    cases: ["matmul:*:slices:*", "matmul:*:widths:*"]
  matmul.slice_sums:
    text: >-
      Given only the columns of some consecutive slices of K, slice_sums gives those slices' f32 sums
      unadded, as M x slices x N. A weight that is summed by whole rows, has g_idx, or has blocks
      that cross rows is refused.
    cases: ["matmul:*:slice_sums:*", "matmul:*:refused:cut"]
  matmul.batch:
    text: The result of a row does not depend on the other rows, on M, or on the run.
    cases: ["matmul:*:batch:*", "matmul:*:batch_dims:*", "matmul:*:edges:*"]
  matmul.groups:
    text: >-
      With g_idx, the columns of both operands are put in the stable order of their groups before x
      is quantized. A weight whose columns move refuses a quantized x. Groups that are not all of
      the block size are refused, but for a short last one.
    cases: ["matmul:*:groups:*", "matmul:*:refused:unequal_groups", "matmul:*:refused:moved_columns"]
  matmul.whole_row:
    text: >-
      For a weight summed by whole rows, x is quantized to the format that the weight names, and acc
      is one int32 sum over K. Splits of K add their int32 sums. A K above the limit, where the sum
      could overflow, is refused.
    cases: ["matmul:int8_*:shape:*", "matmul:int8_*:large_sums:*", "matmul:int8_*:hazard:longest_row", "matmul:*:refused:long_row"]
  matmul.whole_row_output:
    text: >-
      With R rounding to the output dtype and c = f32(1/127^2), the result of a whole row is
      y = R(weight absmax * (x absmax * (f32(acc) * c))), and with a bias R(y + R(bias)). This is
      SwitchBack's order. The bias is added once, however K is split.
    differs: >-
      With K split, SwitchBack's matmul runs its last steps for each part and adds the parts in f16,
      the bias with each.
    cases: ["matmul:int8_*:shape:*", "matmul:*:hazard:bias_once*"]
  matmul.stacks:
    text: >-
      A weight with leading dimensions is a stack of matrices. Those dimensions broadcast against
      all but the last two of x, and each matrix of x is multiplied by its own of the stack.
    cases: ["matmul:*:stacks:*", "matmul:*:refused:stack", "prepare:*:stacks:*"]
  matmul.empty:
    text: M, N or K may be 0. With K = 0 the sum is 0, and goes through the same last steps.
    cases: ["matmul:*:empty:*"]
  matmul.operands:
    text: >-
      The weight ends in N x K, x ends in K, and the bias has N elements, or N for each matrix of a
      stack. Other shapes are refused.
    cases: ["matmul:*:refused:width", "matmul:*:refused:bias", "dequantize:*:refused:short_plane"]
