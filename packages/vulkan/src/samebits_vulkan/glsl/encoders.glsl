// The encoders that several quantize shaders share.
//
// Subnormal inputs need no flushing here. Beside an amax above the block floor they are too small
// to move a code or a scale, and below it the block is a zero block.

// arithmetic.reciprocal: x and amax are both scaled down where 1/amax would be subnormal.
void prescale(inout float x[RUN], float amax) {
    if (amax > RECIPROCAL_CEILING) {
        UNROLL for (uint i = 0u; i < RUN; ++i)
            x[i] *= RECIPROCAL_PRESCALE;
    }
}

float prescaled_reciprocal(float amax) {
    return divide(1.0, amax > RECIPROCAL_CEILING ? amax * RECIPROCAL_PRESCALE : amax);
}

// What brings a scale into [1, 2), exactly.
float inverse_power_of(float scale) {
    return uintBitsToFloat((254u << 23u) - (floatBitsToUint(scale) & EXPONENT));
}

// Before it is rounded to its field.
float symmetric_scale(float amax) {
    return is_below(amax, BLOCK_FLOOR) ? ZERO_BLOCK_SCALE
           : STORES_AMAX               ? amax
                                       : divide(amax, LIMIT);
}

float symmetric_multiplier(float amax) {
    return MULTIPLIER == MULTIPLIER_LIMIT_OVER_AMAX ? divide(LIMIT, amax)
           : MULTIPLIER == MULTIPLIER_INVERSE_STEP  ? divide(1.0, divide(amax, LIMIT))
                                                    : prescaled_reciprocal(amax) * LIMIT;
}

// Needs no clamp: three roundings cannot carry |x| <= amax as far as LIMIT + 1/2.
void encode_symmetric(float x[RUN], float amax, float multiplier, out uint codes[RUN]) {
    if (MULTIPLIER != MULTIPLIER_LIMIT_OVER_AMAX && MULTIPLIER != MULTIPLIER_INVERSE_STEP)
        prescale(x, amax);
    UNROLL for (uint i = 0u; i < RUN; ++i) {
        // Setting the last bit moves a tie outward, and carries no other value across one.
        uint scaled = floatBitsToUint(x[i] * multiplier) | TIES_AWAY;
        codes[i] = uint(nearest_integer(uintBitsToFloat(scaled)));
    }
}

// A UE8M0 scale is given as the power of two that it stands for.
float minifloat_scale(float amax, uint carry) {
    if (is_below(amax, BLOCK_FLOOR)) return ZERO_BLOCK_SCALE;
    if (!UE8M0_SCALES) return divide(amax, LARGEST_LEVEL);
    return uintBitsToFloat((floatBitsToUint(amax) + carry & EXPONENT) -
                           (LARGEST_LEVEL_LOG2 << 23u));
}

// Stands in for the rounded quotient x / scale, with a scale in [1, 2), at a fraction of the cost.
// It lies on the same side of every halfway point between levels, or on the same one.
//
// Those points have MANTISSA_BITS + 2 bits, and a guess finds the nearest number that short. Its
// products with the scale's two halves are exact, so the remainder tells whether the quotient
// rounds to that number. If not, 1.25 times the rest moves off it surely, and not as far as the
// next.
float quotient_for_levels(float x, float scale) {
    float reciprocal = guess_reciprocal(scale), head = round_to_bits(scale, 12u);
    float nearest = round_to_bits(x * reciprocal, MANTISSA_BITS + 2u);
    float remainder = (x - nearest * head) - nearest * (scale - head);
    float power = uintBitsToFloat(floatBitsToUint(nearest) & EXPONENT);
    bool within_half_ulp = abs(remainder) <= power * (scale * (0.5 / SMALLEST_NORMAL));
    return within_half_ulp ? nearest : nearest + remainder * (1.25 * reciprocal);
}

// Adding an f32 whose last bit is the step between the levels here rounds, and counts those steps.
uint nearest_minifloat(float magnitude) {
    const uint DROPPED_BITS = 23u - MANTISSA_BITS;
    // An f32 quotient as the scale leaves nothing far enough above the largest level to round up.
    if (UE8M0_SCALES || E4M3_SCALES) magnitude = min(magnitude, LARGEST_LEVEL);
    uint lowest = floatBitsToUint(SMALLEST_NORMAL_LEVEL);
    uint exponent = max(floatBitsToUint(magnitude) & EXPONENT, lowest);
    uint rounder = exponent + (DROPPED_BITS << 23u);
    uint steps = floatBitsToUint(magnitude + uintBitsToFloat(rounder)) - rounder;
    return steps + (exponent >> DROPPED_BITS) - (lowest >> DROPPED_BITS);
}

// quantize.minifloat. Dividing x and the scale by the scale's power of two first is exact, and
// keeps subnormals out of the remainder.
void encode_minifloat(float x[RUN], float scale, out uint codes[RUN]) {
    float inverse_power = inverse_power_of(scale);
    UNROLL for (uint i = 0u; i < RUN; ++i) {
        float quotient = abs(x[i]) * inverse_power;
        if (!UE8M0_SCALES) quotient = quotient_for_levels(quotient, scale * inverse_power);
        codes[i] = nearest_minifloat(quotient) + (floatBitsToUint(x[i]) >> 31u) * SIGN_CODE;
    }
}

// quantize.scaled_minifloat, for a row scale that is neither 0 nor NaN. Gives the block's scale.
float encode_scaled_minifloat(float x[RUN], float amax, float row_scale, out uint codes[RUN]) {
    float wanted = divide(divide(amax, LARGEST_LEVEL), row_scale);
    float scale = round_to_bits(min(max(wanted, LEAST_E4M3_SCALE), LARGEST_E4M3_SCALE), 4u);
    float multiplier = divide(divide(1.0, row_scale), scale);
    UNROLL for (uint i = 0u; i < RUN; ++i) {
        codes[i] =
            nearest_minifloat(abs(x[i]) * multiplier) + (floatBitsToUint(x[i]) >> 31u) * SIGN_CODE;
    }
    return scale;
}
