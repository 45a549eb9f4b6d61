// How floats enter and leave a shader (spec/arithmetic.yaml).
//
// The build marks every float operator NoContraction, so each is one correctly rounded step, in the
// order written. Vulkan leaves division, rounding to an integer, conversion to and from f16, and
// comparison with a NaN open, so all of those are done on the bits.

const uint MAGNITUDE = 0x7fffffffu, SIGN = 0x80000000u, EXPONENT = 0x7f800000u;
const uint FRACTION = 0x007fffffu, SMALLEST_NORMAL = 0x00800000u;
// In [2^23, 2^24) an f32 has no fraction, so adding 1.5 * 2^23 rounds to the nearest even integer,
// which then stands in the low bits.
const float ROUNDER = 12582912.0;
const int ROUNDER_BITS = 0x4b400000;

const uint F16_INFINITY = 0x7c00u, F16_DROPPED_BITS = 13u, F16_REBIAS = (127u - 15u) << 23u;
const float F16_SMALLEST_NORMAL = 1.0 / 16384.0;

// Magnitudes order like their bits, with NaN on top.
uint magnitude_bits(float value) { return floatBitsToUint(value) & MAGNITUDE; }
bool is_finite(float value) { return magnitude_bits(value) < EXPONENT; }
bool is_nan(float value) { return magnitude_bits(value) > EXPONENT; }
bool is_below(float value, float floor) { return magnitude_bits(value) < floatBitsToUint(floor); }

float nan() { return uintBitsToFloat(NAN_F32); }

uint nan_bits(uint dtype) {
    return dtype == FLOAT32 ? NAN_F32 : dtype == FLOAT16 ? NAN_F16 : NAN_BF16;
}

// Of a finite f16. An f16 subnormal f * 2^-14 is first read as (1 + f) * 2^-15, and the second
// operand of min() mends that. For a normal one it is the larger.
uint widen_f16_magnitude(uint bits) {
    float as_normal = uintBitsToFloat(((bits & 0x7fffu) << F16_DROPPED_BITS) + F16_REBIAS);
    return floatBitsToUint(min(as_normal, (as_normal + as_normal) - F16_SMALLEST_NORMAL));
}

// The value whose bits are at the low end of `bits`. Exact.
float widen(uint dtype, uint bits) {
    uint wide = dtype == BFLOAT16 ? bits << 16u : bits;
    if (dtype == FLOAT16) {
        bool finite = (bits & F16_INFINITY) != F16_INFINITY;
        wide = widen_f16_magnitude(bits) | (finite ? 0u : EXPONENT) | (bits << 16u & SIGN);
    }
    return dtype == UINT8 ? float(bits) : uintBitsToFloat(wide);
}

// Adding just under half, plus the last kept bit, rounds to nearest even.
uint drop_bits(uint bits, uint count) {
    return (bits + low_bits(count - 1u) + (bits >> count & 1u)) >> count;
}

// arithmetic.output, for a value that is neither NaN nor subnormal.
uint narrow_number(uint dtype, float value) {
    uint bits = floatBitsToUint(value);
    if (dtype == BFLOAT16) bits = drop_bits(bits, 16u);
    if (dtype == FLOAT16) {
        uint magnitude = bits & MAGNITUDE;
        // The last bit of an f32 in [0.5, 1) is worth as much as that of an f16 subnormal.
        uint small = floatBitsToUint(uintBitsToFloat(magnitude) + 0.5) - floatBitsToUint(0.5);
        uint large = min(drop_bits(magnitude - F16_REBIAS, F16_DROPPED_BITS), F16_INFINITY);
        bits = (is_below(value, F16_SMALLEST_NORMAL) ? small : large) | (bits >> 16u & 0x8000u);
    }
    return bits;
}

// With arithmetic.nan.
uint narrow(uint dtype, float value) {
    return is_nan(value) ? nan_bits(dtype) : narrow_number(dtype, value);
}

float round_to(uint dtype, float value) { return widen(dtype, narrow(dtype, value)); }

// Keeps the sign.
float zero_below(float value, float floor) {
    return uintBitsToFloat(floatBitsToUint(value) & (is_below(value, floor) ? SIGN : ~0u));
}

// arithmetic.subnormals.
float flush(float value) { return zero_below(value, uintBitsToFloat(SMALLEST_NORMAL)); }

// arithmetic.scale_floor and arithmetic.non_finite.
float read_scale(uint dtype, uint bits) {
    if (dtype == FLOAT16) {  // No f16 but zero is below a floor.
        uint finite = widen_f16_magnitude(bits) | (bits << 16u & SIGN);
        return uintBitsToFloat((bits & F16_INFINITY) == F16_INFINITY ? NAN_F32 : finite);
    }
    float scale = widen(dtype, bits);
    return is_finite(scale) ? zero_below(scale, SCALE_FLOOR) : nan();
}

// matmul.floor.
float read_factor(float factor) {
    return is_below(factor, FACTOR_FLOOR) ? 0.0 : is_finite(factor) ? factor : nan();
}

// rne(), for magnitudes below 2^22.
int nearest_integer(float value) { return floatBitsToInt(value + ROUNDER) - ROUNDER_BITS; }

// a / b, correctly rounded, for a normal b > 0 and a quotient that does not overflow. An `a` or a
// quotient below the normal range gives zero.
//
// The device's own division only gives a guess of the 24-bit significand, which may be a hundred
// units off. The remainder is then small enough to be exact modulo 2^32, and corrects it.
float divide(float a, float b) {
    uint a_bits = magnitude_bits(a), b_bits = floatBitsToUint(b);
    int dividend = int(a_bits & FRACTION | SMALLEST_NORMAL);
    int divisor = int(b_bits & FRACTION | SMALLEST_NORMAL);
    int doubled = int(dividend < divisor);
    dividend <<= doubled;
    float reciprocal = 1.0 / float(divisor);
    int quotient = int(float(dividend) * reciprocal * float(SMALLEST_NORMAL));
    int remainder = (dividend << 23) - quotient * divisor;
    int error = nearest_integer(float(remainder) * reciprocal);
    remainder -= error * divisor;
    // No quotient of two 24-bit numbers lies halfway between two others.
    quotient += error + int(2 * remainder > divisor) - int(2 * remainder < -divisor);

    // The significand's leading bit adds the last 1 to the exponent.
    int exponent = int(a_bits >> 23u) - int(b_bits >> 23u) - doubled + 126;
    uint bits = a_bits < SMALLEST_NORMAL || exponent < 0 ? 0u : uint((exponent << 23) + quotient);
    return uintBitsToFloat(bits | floatBitsToUint(a) & SIGN);
}
