name: adjust_ue8m0_scale_for_half
title: UE8M0 scales as f16 exponents

buffers:
  scales: {extent: "n bytes", fill: 0}
  out: {extent: "n bytes"}

constants:
  bias_difference: 112
  largest_exponent: 30

rules:
  adjust_ue8m0_scale_for_half.value:
    text: >-
      The result is clamp(e - bias difference, 0, largest exponent). As in LMDeploy, this loses
      values: shifted into an f16, a scale of 2^-15 or less is zero, and one above 2^15, or NaN, is
      2^15.
    cases: ["cast:adjust_ue8m0_scale_for_half:values:*", "cast:adjust_ue8m0_scale_for_half:known:*"]
