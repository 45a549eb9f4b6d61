name: adjust_ue8m0_scale_for_half
title: UE8M0 scales as f16 exponents
function: cast.adjust_ue8m0_scale_for_half

operands:
  scales: {shape: [...], dtype: uint8, fill: 0}
results:
  out: {shape: [...], dtype: uint8}

constants:
  bias_difference: {value: 112, text: "The bias of a UE8M0 exponent, less that of an f16's."}
  largest_exponent: {value: 30, text: The exponent field of the largest finite f16.}

rules:
  adjust_ue8m0_scale_for_half.value:
    text: >-
      For each byte e, the result is `clamp(e - bias_difference, 0, largest_exponent)`. As in
      LMDeploy, this loses values. Once the result is shifted into the exponent of an f16, a scale
      of 2^-15 or less is zero, and a scale that is above 2^15 or is NaN is 2^15.
    cases: ["cast:adjust_ue8m0_scale_for_half:values:*", "cast:adjust_ue8m0_scale_for_half:known:*"]
