// rms_norm, for a row that THREADS threads share. It is read thrice.
#pragma once
#include "functions.cuh"
#include "reduce.cuh"

struct Norm {
    float amax = RMS_NORM_AMAX_FLOOR, s, r;
    u64 squares = 0;

    DEVICE void measure(float x) { amax = larger_or_nan(amax, fabsf(x)); }
    // Powers of two divide by their exponents.
    DEVICE void find_scale() {
        amax = reduce_row(amax, LargestOrNan{});
        const u32 power = __float_as_uint(amax) & EXPONENT;
        s = __uint_as_float(__float_as_uint(RMS_NORM_SCALED_AMAX) - power + __float_as_uint(1.0f));
    }

    DEVICE void add_square(float x) {
        const i64 q = nearest_integer(x * s);
        squares += q * q;
    }
    DEVICE void find_factor(int k, float eps) {
        const float d = float(reduce_row(squares, Plus{})) / float(k) + (eps * s) * s;
        r = !is_finite(amax) ? __uint_as_float(NAN_F32) : d == 0.0f ? d : 1.0f / sqrtf(d);
    }

    DEVICE float apply(float x, float weight) const {
        return floored(x * s * r, RMS_NORM_FACTOR_FLOOR) * floored(weight, RMS_NORM_FACTOR_FLOOR);
    }
};
