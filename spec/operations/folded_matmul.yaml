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
  block_elems: {value: 128, text: "The columns of a block of x, and of a tile of the weight."}
  limit: {value: 127, text: "The largest magnitude of a folded code, of the weight or of x."}
  fraction_bits: {value: 8, text: The bits of r and c that lie below a folded code.}
  amax_floor: {log2: -48, text: A row or a token with a smaller amax counts as zeros.}
  minimum_share: {log2: -6, text: A row's amax is at least this share of any minimum in it.}
  largest_float_factor: {value: 65024, text: "The bound on f, for levels that are floats."}
  outlier_run: {value: 32, text: The columns of a run in the test for outliers.}
  outlier_ratio: {value: 96, text: The most that a run's peak may be of the median peak.}
  height_margin: {value: 2, text: "What a block's height adds to its mean, for truncating and rounding."}
  least_height: {value: 8, text: The least height of a block of x.}
  ticks: {value: 8192, text: The steps in which a block's amax is compared with its token's.}
  budget: {value: 132104, text: "The most that a token's sum of m * h may be, so that S fits an int32."}
  step_ceiling: {log2: 124, text: A token whose Dx is this or more counts as not finite.}
  max_k: {value: 131072, text: The longest row.}
  size_limit_percent: {value: 115, text: "The most that a folded weight takes, of its stored size."}

limits:
  - {size: K, most: max_k, reason: its int32 sum could overflow beyond that}

rules:
  fold.levels:
    text: >-
      An element has a level qw, and its sub-block has dw and mw. They are those of matmul.term,
      matmul.table and matmul.minimum, without matmul.floor, and mw is 0 without a minimum. A format
      with a divisor has dw = scale * f32(1 / divisor). In a format with a table and no table scale,
      the levels are the table's floats. A format without that matmul has the same terms, from the
      scales that it decodes with. With g_idx, the columns are in the order of matmul.groups.
    cases: ["folded_matmul:*:shape:*", "folded_matmul:*:groups:*"]
  fold.amax:
    text: >-
      An element's magnitude is |qw * dw - mw|. A row's amax A is the largest of its elements'
      magnitudes, of minimum_share * |mw|, and of L * |dw| for each element whose level is not 0.
      L is the format's least level, or its divisor, or 0. Levels that a row does not hold have no
      part in A.
    cases: ["folded_matmul:*:absent_levels:*", "folded_matmul:*:exact:*"]
  fold.codes:
    text: >-
      With F = (limit * 256) / A, r = rne(dw * F) and c = rne(-mw * F), an element folds to
      w8 = (qw * r + c + 128) >> 8, which is within the limit. The row has Dw = A / limit. A row of
      int8 codes folds to itself unless it holds -128, which rescales it by 127/128. MXFP4 is exact
      for scales within a factor of 8 of the row's largest.
    cases: ["folded_matmul:*:shape:*", "folded_matmul:*:exact:*"]
  fold.row_scale:
    text: >-
      With a row scale G, A comes from the decoded scales as usual. F is then multiplied by G, and r
      comes from a dw of the block's E4M3 scale alone. A row whose G reads as 0 has A = 0.
    cases: ["folded_matmul:nvfp4:*"]
  fold.float_levels:
    text: >-
      Levels that are floats have F = limit / A. f is dw * F, clamped to the largest float factor
      and rounded to f16, and w8 = rne(qw * f). That product is exact, so one fused f16 step gives it.
    cases: ["folded_matmul:fp8_*:*"]
  fold.special_rows:
    text: >-
      A row whose A is below the amax floor has F = 0 and Dw = 0. A row with a NaN or an infinity
      among the terms of its A has F = 0 and Dw = NaN. Both fold to zeros.
    cases: ["folded_matmul:*:extremes:*"]
  fold.outliers:
    text: >-
      A row is cut into runs of outlier_run columns, and a run's peak is its largest magnitude. Only
      peaks that are finite, and neither 0 nor subnormal, count. A matrix is refused if a peak is above
      outlier_ratio times both the matrix' lower median and its own row's, compared exactly. Each
      matrix of a stack is tested alone. The caller may turn the test off, which changes no bit.
    cases: ["folded_matmul:*:refused:outlier"]
  fold.size:
    text: >-
      A folded weight takes at most the size limit of its stored size, if N is a multiple of 16 and
      K is a multiple of 128 and of the format's block, and with a row scale at least 512. Other shapes are padded to whole tiles.
      unprepare gives back every stored byte.
    cases: ["folded_matmul:*:round_trip:*"]
  folded_matmul.sum:
    text: >-
      x is folded as fold_activations says, and floats and a folded x give the same bits. S is the
      sum over x's blocks of m * (w8 . qx). It fits an int32, and so does any part of it, so a kernel
      may add in any order. A kernel may also keep one accumulator, and after each block multiply it
      by m / (the next m) modulo 2^32. That product wraps. No addition then overflows, because the
      accumulator is (a part of S + j * 2^32) / m for some |j| < m / 2.
    differs: The home libraries keep each block's scale as a float, so their bits are not ours.
    cases: ["folded_matmul:*:large_sums:*", "folded_matmul:*:folded_x:*", "folded_matmul:*:widths:*",
            "folded_matmul:*:longest:*"]
  folded_matmul.output:
    text: The result is f32(S) * (Dx * Dw), plus the bias if there is one, rounded once.
    cases: ["folded_matmul:*:shape:*", "folded_matmul:*:edges:*", "folded_matmul:*:extremes:*"]
  folded_matmul.operands:
    text: >-
      matmul.batch, matmul.groups, matmul.stacks and matmul.empty hold here too. A K above the
      limit is refused, and so is a format that cannot be folded.
    cases: ["folded_matmul:*:batch:*", "folded_matmul:*:stacks:*", "folded_matmul:*:empty:*",
            "folded_matmul:*:refused:*"]
