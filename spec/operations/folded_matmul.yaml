name: folded_matmul
title: x @ W.T + bias, as one int32 sum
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
  block_elems: {value: 128, text: "The columns of a block of x. The blocks of the weight may have another size."}
  limit: {value: 127, text: "The largest magnitude of a folded code, of the weight or of x."}
  fraction_bits: {value: 8, text: The bits of r and c that lie below a folded code.}
  amax_floor: {log2: -48, text: A row of the weight or a token with a smaller amax counts as zeros.}
  minimum_share: {log2: -6, text: A row's amax is at least this share of any minimum in it.}
  largest_float_factor: {value: 65024, text: "The bound on f, for levels that are floats."}
  outlier_run: {value: 32, text: The columns of a run in the test for outliers.}
  outlier_ratio: {value: 96, text: The most that a run's amax may be of the median one.}
  height_margin: {value: 2, text: "What a block's height adds to its mean, for truncating and rounding."}
  least_height: {value: 8, text: The least height of a block of x.}
  ticks: {value: 8192, text: How finely a block's amax is compared with its token's.}
  budget: {value: 132104, text: "The most that a token's sum of m * h may be, so that S fits an int32."}
  step_ceiling: {log2: 124, text: A token whose Dx is this or more counts as not finite.}
  max_k: {value: 131072, text: The longest row.}
  size_limit_percent: {value: 115, text: "The most that a folded weight takes, in percent of its stored size."}

limits:
  - {size: K, most: max_k, reason: its int32 sum could overflow beyond that}

rules:
  folded_matmul.steps:
    text: >-
      This is what sb.matmul does with a weight from sb.prepare(w, fold=True). It brings each row of
      the weight to int8 codes w8 under one float step Dw, and each row of x, which is called a
      token, to integers under one float step Dx. A result is then one integer sum times the two
      steps. How a backend keeps the weight in memory is its own choice, and changes no bit.
    steps:
      - From the weight's stored planes, find qw, dw and mw for each element by fold.levels.
      - Find each row's A by fold.amax. If fold.special_rows applies, the row skips step 3.
      - >-
        Find each row's Dw and each element's w8 by fold.codes. The format `nvfp4` changes that as
        fold.row_scale says, and `fp8_block` and `fp8_channel` take fold.float_levels instead.
      - >-
        Fold each token as `fold_activations` says, which gives the codes qx, a multiplier m for
        each block, and Dx. A caller may pass those three in place of x.
      - For each token and each row of the weight, find the integer S by folded_matmul.sum.
      - Turn S into the result by folded_matmul.output.
    cases: ["folded_matmul:*:shape:*"]
  fold.levels:
    text: >-
      Each element of the weight has a level qw, a factor dw and a minimum mw, and its value is
      about `qw * dw - mw`. The element takes the fields of its own block and sub-block. In `nf4`
      and `fp4`, blocks run across rows, so the element in row n and column k lies in block
      `(n * K + k) // block_size`, where n counts through all the matrices of a stack.
    steps:
      - >-
        In a format with a `table_scale`, `qw = integer_table[code]`. In `fp8_block` and
        `fp8_channel`, qw is the float `table[code]`. In `int4_group`, `qw = code - zero_point`. In
        any other format, `qw = code - code_offset`.
      - >-
        Read the block's scale as decoding does. A stored float reads as zero if its magnitude is
        below `scale_floor`, and as NaN if it is not finite. Three kinds of scale are not stored as
        floats, and dequantize.nested, dequantize.row_scale and mxfp4.value give those.
      - >-
        In a format with sub-scales, set
        `dw = scale * (sub_scale - sub_scale_offset) * level_factor`. In any other, set
        `dw = scale * level_factor`. The floor of matmul.floor does not apply.
      - >-
        Read any minimum like a scale. In `q2_k`, `q4_k` and `q5_k`, `mw = minimum * sub_minimum`.
        In `q4_1` and `q5_1`, `mw = -minimum`. In a format without a minimum, `mw = 0`.
      - >-
        If the weight has a `g_idx`, sort its columns by `g_idx`, and keep columns of the same group
        in their order. Put the columns of x in the same order before x is folded.
    cases: ["folded_matmul:*:shape:*", "folded_matmul:*:groups:*"]
  fold.amax:
    text: >-
      An element's magnitude is `|qw * dw - mw|`. A row's A is the largest of the following values,
      over the row's K elements, and 0 if K is 0. Padding has no part in A, and neither has a level
      that the row does not hold.
    steps:
      - Each element gives its magnitude.
      - Each element gives `|mw| * minimum_share`.
      - >-
        Each element whose qw is not 0 gives `least_level * |dw|`, if the format has a
        `least_level`.
    cases:
      - "folded_matmul:*:absent_levels:*"
      - "folded_matmul:*:cancelling:*"
      - "folded_matmul:*:exact:*"
  fold.codes:
    text: >-
      These steps fold a row whose levels are integers. With them, a row of int8 codes folds to
      itself unless it holds -128, which rescales it by 127/128. A block of `mxfp4` folds without
      loss if its scale is within a factor of 8 of the row's largest.
    steps:
      - Set `F = (limit * 2^fraction_bits) / A` and `Dw = A / limit`.
      - >-
        For each element, set the integers `r = rne(dw * F)` and `c = rne(-mw * F)`. Where qw is 0,
        `dw * F` can be too large for an integer or even infinite, and `qw * r` counts as 0.
      - >-
        Set `w8 = (qw * r + c + 2^(fraction_bits - 1)) >> fraction_bits`. Its magnitude never
        exceeds `limit`, so it needs no clamp.
    cases: ["folded_matmul:*:shape:*", "folded_matmul:*:exact:*"]
  fold.row_scale:
    text: >-
      In `nvfp4`, A, F and Dw are found as in any other format, from a dw that includes the row
      scale. Only r differs: it is `r = rne((b * level_factor) * (F * row_scale))`, where b is the
      level of the block's E4M3 scale. If the row scale reads as 0 and every b is finite, the row
      has `A = 0`.
    cases: ["folded_matmul:nvfp4:*"]
  fold.float_levels:
    text: >-
      These steps fold a row of `fp8_block` or `fp8_channel`, whose levels are floats. A level that
      is NaN makes its row a special one.
    steps:
      - Set `F = limit / A` and `Dw = A / limit`.
      - >-
        For each element, set `f = f16(clamp(dw * F, -largest_float_factor, largest_float_factor))`.
        A subnormal f16 is kept.
      - >-
        Set `w8 = rne(qw * f)`. The product is exact in f32, so a kernel may also round it with one
        fused f16 operation.
    cases: ["folded_matmul:fp8_*:*"]
  fold.special_rows:
    text: >-
      If any of the values of fold.amax is a NaN or an infinity, the row has `Dw = NaN`. That
      includes a NaN scale under levels that are all 0. Any other row with `A < amax_floor` has
      `Dw = 0`. In both cases, `F = 0` and every w8 of the row is 0.

      So the floors of dequantize.nested change no folded result. A block's scale that depends on
      them is below 2^-78, which gives `r = 0` in every row that has an F.
    cases: ["folded_matmul:*:extremes:*"]
  fold.outliers:
    text: >-
      Folding refuses a matrix that would lose too much precision. The test changes no bit of a
      result, and the caller may turn it off. Each matrix of a stack is tested alone. The median of
      n values is the one at index `(n - 1) // 2` in ascending order.
    steps:
      - >-
        Cut each row into runs of `outlier_run` columns, of which the last may be short. A run's
        amax is the largest magnitude of its elements, as fold.amax defines that.
      - Leave out every run whose amax is 0, subnormal or not finite.
      - Find the median amax of the runs of the whole matrix, and that of the runs of each row.
      - >-
        Refuse the matrix if some run's amax is more than `outlier_ratio` times the matrix's median
        and also more than `outlier_ratio` times its own row's. These products are exact, as in f64.
    cases: ["folded_matmul:*:refused:outlier"]
  fold.size:
    text: >-
      A folded weight takes at most `size_limit_percent` percent of its stored size. That holds if N
      is a multiple of 16, and K is a multiple of 128 and of the format's block. In a format with a
      row scale, K must also be at least 512. Other shapes are padded to whole tiles of 16 rows by
      128 columns. In every case, `unprepare` gives back every stored byte.
    cases: ["folded_matmul:*:round_trip:*"]
  folded_matmul.sum:
    text: >-
      For one token and one row of the weight, `S = sum(m * dot(w8, qx))`. The sum runs over the
      token's blocks of `block_elems` columns, and each dot product over the columns of one block.
      Columns past K add nothing. Floats and an x that is already folded give the same bits.

      S fits an int32, and so does any part of it, so a kernel may add in any order. A kernel may
      also keep one accumulator, and after each block multiply it by that block's m and by the
      inverse of the next block's m, modulo 2^32. That product wraps. No addition then overflows,
      because the accumulator is `(P + j * 2^32) / m`, where P is a part of S and `|j| < m / 2`.
    differs: The home libraries keep each block's scale as a float, so their bits are not ours.
    cases: ["folded_matmul:*:large_sums:*", "folded_matmul:*:folded_x:*", "folded_matmul:*:widths:*",
            "folded_matmul:*:longest:*"]
  folded_matmul.output:
    text: >-
      Special tokens and special rows take these steps like any others. So a NaN in Dx or Dw gives
      NaN, and so does an S of 0 where `Dx * Dw` overflows.
    steps:
      - Set `y = f32(S) * (Dx * Dw)`.
      - >-
        If there is a bias, convert the row's bias to f32 as arithmetic.subnormals says, and set
        `y = y + bias`.
      - >-
        Round y once to the output dtype, as arithmetic.output, arithmetic.subnormals and
        arithmetic.nan say.
    cases: ["folded_matmul:*:shape:*", "folded_matmul:*:edges:*", "folded_matmul:*:extremes:*"]
  folded_matmul.operands:
    text: >-
      The rules matmul.batch, matmul.groups, matmul.stacks, matmul.empty and matmul.operands hold
      here too. A K above `max_k` is refused, and so is a format that cannot be folded.
    cases: ["folded_matmul:*:batch:*", "folded_matmul:*:stacks:*", "folded_matmul:*:empty:*",
            "folded_matmul:*:refused:*"]
