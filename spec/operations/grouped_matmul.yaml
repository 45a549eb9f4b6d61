name: grouped_matmul
title: Each token by the experts that it is routed to
function: grouped_matmul
inherits: folded_matmul

operands:
  w: {shape: [E, N, K], forms: [prepared], fill: 0}
  x: {shape: [R, K], dtype: floats, forms: [array, planes], fill: 0}
  experts: {shape: [M, T], dtype: int32, fill: 0}
  bias: {shape: [E, N], dtype: floats, optional: true, fill: 0}
attributes:
  dtype: {type: dtype}
requires:
  - {test: R == M or R == M * T, otherwise: "x has {R} rows; expected {M} or {M * T}"}
  - {test: M * T < 2**30, otherwise: "experts has {M * T} entries; expected fewer than 2^30"}
results:
  out: {shape: [M, T, N], dtype: dtype}

rules:
  grouped_matmul.rows:
    text: >-
      The result `out[m, t]` is the `folded_matmul` of one row of x with the matrix `experts[m, t]`
      of the stack, and with that matrix's bias. The row of x is m if x has M rows, and `m * T + t`
      otherwise. An expert may get no token, or one token several times.
    cases: ["grouped_matmul:*:shape:*", "grouped_matmul:*:routed:*", "grouped_matmul:*:many:*",
            "grouped_matmul:*:folded_x:*", "grouped_matmul:*:empty:*"]
  grouped_matmul.range:
    text: >-
      An index in `experts` that is below 0, or is E or more, reads no weight and no bias. Its N
      results are NaN.
    cases: ["grouped_matmul:*:extremes:*"]
