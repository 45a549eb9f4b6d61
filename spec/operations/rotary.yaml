name: rotary
title: Turns pairs of each head's elements by their token's position
function: nn.rotary

operands:
  x: {shape: [..., H, D], dtype: floats, strided: true, fill: 0}
  positions: {shape: [...], dtype: int32, fill: 0}
  table: {shape: [P, R, 2], dtype: float32, fill: 0}
attributes:
  interleaved: {type: bool}
requires:
  - {test: 2 * R <= D, otherwise: "the table has {R} pairs, and a head of x only {D} elements"}
results:
  out: {shape: [..., H, D], dtype: x}

constants:
  factor_floor: {log2: -50, text: A smaller factor of a product reads as +0.}

rules:
  rotary.value:
    text: >-
      Pair i is the elements i and R + i of a head or, if interleaved, 2i and 2i + 1. With (a, b) the
      pair and (c, s) = table[position, i], it becomes (a * c - b * s, b * c + a * s). Each factor
      below the factor floor in magnitude reads as +0. Elements from 2R on are copied.
    differs: transformers rounds the table and each product to x's dtype.
    cases: ["nn:rotary:tail:*", "nn:rotary:attributes:*", "nn:rotary:known:*", "nn:rotary:mixes:*",
            "nn:rotary:dtypes:*", "nn:rotary:batch:*", "nn:rotary:refused:*"]
  rotary.range:
    text: A position below 0, or of P or more, reads nothing of the table. Its token is NaN throughout.
    cases: ["nn:rotary:extremes:*"]
  rotary.table:
    text: >-
      rotary_table takes pair i's frequency as the real number theta^(-i / R), scaled by the
      formulas of Llama 3 or YaRN if asked, to 50 decimal digits. Its step is the integer
      rne(frequency * 2^64 / (2 pi)), and a position's phase is position * step modulo 2^64. The
      phase is split into the nearest quarter turn and a signed rest, and a = f64(rest) *
      f64(2 pi / 2^64). The cosine and sine of a are their Taylor sums up to a^16 and a^17, by
      Horner's rule in a * a, in f64. They are turned by the quarter turns, multiplied by YaRN's
      attention factor as an f64, and rounded to f32.
    differs: transformers multiplies position and frequency in f32, which is off by 0.004 at 100,000.
    cases: ["nn:rotary:table:*"]

trials:
  sizes: {H: [3, 8], D: [64, 128, 80], P: [50], R: [16, 32]}
  attributes: {interleaved: [false, true]}
  indices: {positions: P}
  mixes: [{D: 128, R: 64}, {D: 128, R: 64, interleaved: true}, {D: 7, R: 3, interleaved: true}]
  examples:
    - sizes: {H: 1, D: 3, P: 2, R: 1}
      arguments: {x: [2, 3, 5], positions: [1], table: [1, 0, 0, 1], interleaved: false}
      results: {out: [-3, 2, 5]}
