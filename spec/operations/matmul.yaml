name: matmul
title: x @ W.T + bias, on integers
function: matmul

operands:
  w: {shape: [N, K], forms: [prepared], fill: 0}
  x: {shape: [..., K], dtype: floats, forms: [array, planes], fill: 0}
  bias: {shape: [N], dtype: floats, optional: true, fill: 0}
attributes:
  dtype: {type: dtype}
results:
  out: {shape: [..., N], dtype: dtype}

constants:
  block_activation: {value: q8_act, text: "The format of x, for a weight that is summed by blocks."}
  unit_elems: {value: 256, text: The columns of a unit of K.}
  slices: {value: 8, text: How many slices K is cut into.}
  factor_floor: {log2: -50, text: A smaller factor of a term reads as zero.}
  whole_row_max_k: {value: 131071, text: The longest row whose int32 sum cannot overflow.}

limits:
  - {size: K, most: whole_row_max_k, sum: whole_row, reason: its int32 sum could overflow beyond that}
  - {size: K, most: 2**31, backends: [cuda], reason: its kernels count columns in 32 bits}
  - size: K
    most: 2**20
    backends: [vulkan, kompute]
    reason: a tile's rows must fit the smallest binding, and lavapipe ends a loop after 65,535 turns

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
