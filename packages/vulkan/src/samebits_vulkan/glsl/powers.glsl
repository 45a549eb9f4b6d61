// arithmetic.exp2 and arithmetic.log.

float power_of_two(int n) { return intBitsToFloat(n + 127 << 23); }

// z - rne(z).
float fraction_of(float z) { return z - ((z + ROUNDER) - ROUNDER); }

// value * 2^rne(z), where both that and the value are normal.
float times_whole_power(float value, float z) {
    return intBitsToFloat(floatBitsToInt(value) + (nearest_integer(z) << 23));
}

float exact_exp2(float z) {
    float f = fraction_of(z);
    float p = ((((EXP2_0 * f + EXP2_1) * f + EXP2_2) * f + EXP2_3) * f + EXP2_4) * f + EXP2_5;
    return times_whole_power(p, z);
}

float exact_log(float s) {
    int e = floatBitsToInt(s) - floatBitsToInt(ROOT_HALF) >> 23;
    float m = intBitsToFloat(floatBitsToInt(s) - (e << 23));
    float t = divide(m - 1.0, m + 1.0), square = t * t;
    float q = (((LOG_0 * square + LOG_1) * square + LOG_2) * square + LOG_3) * square + LOG_4;
    return float(e) * LN_2 + t * q;
}
