// The steps of rms_norm, for a workgroup that has one row and has called start_reducing.
#include "reduce.glsl"

// s, from each thread's largest magnitude. It is NaN if the row is not finite.
float norm_scale(uint amax) {
    uint power = group_max(max(amax, floatBitsToUint(RMS_NORM_AMAX_FLOOR))) & EXPONENT;
    // Powers of two divide by their exponents.
    uint s = floatBitsToUint(RMS_NORM_SCALED_AMAX) - power + floatBitsToUint(1.0);
    return uintBitsToFloat(power == EXPONENT ? NAN_F32 : s);
}

// The low word is exact modulo 2^32. A sum of floats is within 2^27 of the whole, which tells the
// high word in fewer integer steps than carries would.
uvec2 squares_of(Run x, float s) {
    const float WORD = 4294967296.0;
    uint low = 0u;
    float roughly = 0.0;
    EACH(i, 8u) {
        float t = x[i / 4u][i % 4u] * s;
        int q = nearest_integer(t);
        low += uint(q * q), roughly += t * t;
    }
    return uvec2(low, nearest_integer((roughly - float(low)) * (1.0 / WORD)));
}

// r, from each thread's squares.
float norm_factor(uvec2 squares, float s, uint k, float eps) {
    squares = group_sum(squares);
    float r = 0.0;
    if (gl_LocalInvocationIndex == 0u) {
        float d = divide(to_float(squares), float(int(k))) + (eps * s) * s;
        r = is_nan(s) ? nan() : d == 0.0 ? 0.0 : divide(1.0, square_root(d));
    }
    return from_first_thread(r);
}

vec4 normed(vec4 x, float s, float r, vec4 weight) {
    return floored(x * s * r, RMS_NORM_FACTOR_FLOOR) * floored(weight, RMS_NORM_FACTOR_FLOOR);
}
