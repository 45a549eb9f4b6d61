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
      out[m, t] is the folded matmul of one row of x by the matrix experts[m, t], with that matrix'
      bias. The row is m if x has M rows, and m * T + t otherwise. An expert may get no token, or
      one token several times.
    cases: ["grouped_matmul:*:shape:*", "grouped_matmul:*:routed:*", "grouped_matmul:*:many:*",
            "grouped_matmul:*:folded_x:*", "grouped_matmul:*:empty:*"]
  grouped_matmul.range:
    text: An index below 0, or of E or more, reads no weight and no bias. Its results are NaN.
    cases: ["grouped_matmul:*:extremes:*"]
