name: silu_mul
title: SiLU of a gate, times the other half of a gated layer
function: nn.silu_mul

operands:
  gate: {shape: [..., K], dtype: floats, strided: true, fill: 0}
  up: {shape: [..., K], dtype: gate, strided: true, fill: 0}
results:
  out: {shape: [..., K], dtype: gate}

constants:
  largest_power: {value: 64, text: The largest magnitude of z that the exponential is taken of.}
  factor_floor: {log2: -50, text: A smaller factor of a result reads as +0.}

rules:
  silu_mul.value:
    text: Each result depends on one element of `gate` and one of `up`. A NaN in either gives NaN.
    steps:
      - Set `z = -gate * log2_e`.
      - >-
        If `z >= largest_power`, set `s = 0`. Otherwise set
        `s = gate / (1 + exp2(max(z, -largest_power)))`.
      - >-
        The result is `floored(s, factor_floor) * floored(up, factor_floor)`, rounded to the dtype
        of `gate`.
    differs: transformers rounds the SiLU to the gate's dtype before the product.
    cases: ["nn:silu_mul:*"]

trials:
  sizes: {K: [72, 1536, 14336]}
  examples:
    - sizes: {K: 3}
      arguments: {gate: [0, 32, -100], up: [5, 0.5, 7]}
      results: {out: [0, 16, 0]}
