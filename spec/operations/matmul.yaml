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
      This is the matmul of a weight that is not folded. The weights of `int8_rowwise` and
      `int8_tensorwise` are summed by whole rows, as matmul.whole_row says. All others are summed by
      blocks, as matmul.term and matmul.order say.

      For a weight that is summed by blocks, x is quantized to `block_activation`. Its `block_size`
      is the size of the weight's sub-block, or of its block if it has none, but at least 32 and at
      most 128. A caller may pass an x that is already quantized, and one with another `block_size`
      is refused.
    differs: >-
      The home libraries keep x in floats, or quantize it and add in an order of their own, so a
      matmul by blocks does not give their bits.
    cases: ["matmul:*:quantized_x:*", "matmul:*:refused:activation"]
  matmul.term:
    text: >-
      A term belongs to one row of x and one row of the weight. It covers the columns that one block
      of x shares with one sub-block of the weight, or with one block if the format has no
      sub-blocks.
    steps:
      - >-
        Let qx be the codes of x in those columns, and qw the weight's integer levels. In
        `int4_group`, `qw = code - zero_point`. In a format with a table, matmul.table gives qw. In
        any other, `qw = code - code_offset`.
      - >-
        Read the weight's scale as step 2 of dequantize.value says. Set
        `dw = scale * (sub_scale - sub_scale_offset) * level_factor` or, in a format without
        sub-scales, `dw = scale * level_factor`. Let dx be the scale of x's block. Apply
        matmul.floor to dw and to dx.
      - Set `term = f32(dot(qw, qx)) * (dw * dx)`. The dot product stays below 2^22 in magnitude.
      - In a format with a minimum, change the term as matmul.minimum says.
    cases: ["matmul:*:shape:*", "matmul:*:hazard:scale_per_group", "matmul:*:hazard:k_tail*"]
  matmul.table:
    text: >-
      A format with a table has `qw = integer_table[code]`. Those integers are the levels times
      `table_scale`, rounded, and `level_factor` makes up for that in dw.
    cases: ["matmul:nf4:shape:*", "matmul:fp4:shape:*", "matmul:mxfp4:shape:*"]
  matmul.minimum:
    text: >-
      A minimum is read as arithmetic.scale_floor says. In `q4_k` and `q5_k`,
      `mw = minimum * sub_minimum`, and in `q4_1` and `q5_1`, `mw = -minimum`. Let sx be the field
      `sum` of x's block, after matmul.floor. Set `term = term - mw * sx`. Without a minimum, the
      field `sum` is not read, so not even a NaN in it has an effect.
    cases: ["matmul:q4_k:shape:*", "matmul:*:extremes:*"]
  matmul.overlap:
    text: >-
      A block of x can overlap two blocks or sub-blocks of the weight, where the weight's blocks run
      across rows or its sub-blocks have 16 elements. It then makes a term with each, in the order
      of the columns. Columns past K make no term, so not even a NaN in the next row's block has an
      effect.
    cases: ["matmul:nf4:shape:*", "matmul:q6_k:shape:*", "matmul:*:hazard:nan_in_next_row", "matmul:*:quantized_x:*"]
  matmul.floor:
    text: >-
      This rule applies to dw, dx and sx. Such a factor v is replaced with
      `floored(v, factor_floor)`, or with NaN if it is not finite. No subnormal can then arise
      before the bias is added.
    cases: ["matmul:*:extremes:*"]
  matmul.order:
    text: The terms of a result are added in an order that depends on K alone.
    steps:
      - >-
        Set `U = ceil_div(K, unit_elems)`, and cut K into `slices` slices. Slice i starts at column
        `unit_elems * (i * U // slices)`, and ends where the next one starts or at K. A slice may be
        empty.
      - >-
        The sum of a slice starts at +0, and adds the slice's terms one at a time, in the order of
        their columns.
      - The total starts at +0, and adds the sums of the slices in order.
      - If there is a bias, convert it to f32 and add it to the total.
      - Round the total once to the output dtype, as arithmetic.output says.
    cases: ["matmul:*:slices:*", "matmul:*:widths:*"]
  matmul.batch:
    text: >-
      The result for a row of x depends neither on the other rows, nor on their number, nor on the
      run.
    cases: ["matmul:*:batch:*", "matmul:*:batch_dims:*", "matmul:*:edges:*"]
  matmul.groups:
    text: >-
      If the weight has a `g_idx`, its columns are sorted by `g_idx`, and columns of the same group
      keep their order. The columns of x are put in the same order before x is quantized. So a
      weight whose columns move refuses an x that is already quantized. Every group must have
      `block_size` columns, except that the last may have fewer. Other weights are refused.
    cases: ["matmul:*:groups:*", "matmul:*:refused:unequal_groups", "matmul:*:refused:moved_columns"]
  matmul.whole_row:
    text: >-
      For a weight that is summed by whole rows, x is quantized to `int8_rowwise`. With qw and qx
      the codes of one row of each, `acc = dot(qw, qx)` is one int32 sum over all of K. A kernel
      that splits K adds the int32 sums of the parts. A K above `whole_row_max_k` is refused,
      because the sum could overflow.
    cases: ["matmul:int8_*:shape:*", "matmul:int8_*:large_sums:*", "matmul:int8_*:hazard:longest_row", "matmul:*:refused:long_row"]
  matmul.whole_row_output:
    text: >-
      These steps make a result from acc, in the order of SwitchBack. In them, `R(v)` rounds v to
      the output dtype as arithmetic.output says. The bias is added once, however K is split.
    steps:
      - >-
        Let dw be the stored scale of the weight's row or tensor, and dx that of x's row. Apply
        matmul.floor to both.
      - Set `c = 1 / f32(127 * 127)` and `y = R(dw * (dx * (f32(acc) * c)))`.
      - >-
        Without a bias, the result is y. With one, it is `R(y + R(bias))`, where the addition is in
        f32.
    differs: >-
      With K split, SwitchBack's matmul runs its last steps for each part and adds the parts in f16,
      the bias with each.
    cases: ["matmul:int8_*:shape:*", "matmul:*:hazard:bias_once*"]
  matmul.stacks:
    text: >-
      A weight with leading dimensions is a stack of matrices. Those dimensions broadcast, as in
      NumPy, against all but the last two dimensions of x. Each matrix of x is multiplied by its own
      matrix of the stack.
    cases: ["matmul:*:stacks:*", "matmul:*:refused:stack", "prepare:*:stacks:*"]
  matmul.empty:
    text: >-
      N, K and the number of rows of x may each be 0. With `K = 0` the sum is 0, and it goes through
      the same last steps as any other.
    cases: ["matmul:*:empty:*"]
  matmul.operands:
    text: >-
      The weight's last two dimensions are N and K, and the last dimension of x is K. The bias has N
      elements or, for a stack, may have N for each matrix. Other shapes are refused.
    cases: ["matmul:*:refused:width", "matmul:*:refused:bias", "dequantize:*:refused:short_plane"]
