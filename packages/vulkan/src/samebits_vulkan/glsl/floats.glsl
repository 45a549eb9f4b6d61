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
const float F16_SMALLEST_NORMAL = 1.0 / 16384.0, F16_OVERFLOW = 65536.0;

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
uint upcast_f16_magnitude(uint bits) {
    float as_normal = uintBitsToFloat(((bits & 0x7fffu) << F16_DROPPED_BITS) + F16_REBIAS);
    return floatBitsToUint(min(as_normal, (as_normal + as_normal) - F16_SMALLEST_NORMAL));
}

// The value whose bits are at the low end of `bits`. Exact.
float upcast(uint dtype, uint bits) {
    uint wide = dtype == BFLOAT16 ? bits << 16u : bits;
    if (dtype == FLOAT16) {
        bool finite = (bits & F16_INFINITY) != F16_INFINITY;
        wide = upcast_f16_magnitude(bits) | (finite ? 0u : EXPONENT) | (bits << 16u & SIGN);
    }
    if (dtype == INT8) return float(bitfieldExtract(int(bits), 0, 8));
    return dtype == UINT8 ? float(bits) : uintBitsToFloat(wide);
}

// An f32 that is 2^13 times as large has the f16's last bit as its own, so adding one rounds, and
// leaves the count of such bits at the low end. Its exponent, shifted down, is the f16's plus 126,
// which the 2 that it starts with makes 128: a multiple of 32, and so masked away.
uint downcast_f16_magnitude(float value) {
    float magnitude = min(abs(value), F16_OVERFLOW);
    uint exponent =
        max(floatBitsToUint(magnitude) & EXPONENT, floatBitsToUint(F16_SMALLEST_NORMAL));
    uint sum = floatBitsToUint(magnitude +
                               uintBitsToFloat(exponent + (F16_DROPPED_BITS << 23u) + (2u << 10u)));
    return sum + (sum >> F16_DROPPED_BITS) & 0x7fffu;
}

// arithmetic.output, for a value that is neither NaN nor subnormal.
uint downcast_number(uint dtype, float value) {
    uint bits = floatBitsToUint(value);
    // Adding just under half, plus the last kept bit, rounds to nearest even.
    if (dtype == BFLOAT16) bits = (bits + 0x7fffu + (bits >> 16u & 1u)) >> 16u;
    if (dtype == FLOAT16) bits = downcast_f16_magnitude(value) | (bits >> 16u & 0x8000u);
    return bits;
}

// With arithmetic.nan.
uint downcast(uint dtype, float value) {
    return is_nan(value) ? nan_bits(dtype) : downcast_number(dtype, value);
}

float round_to(uint dtype, float value) { return upcast(dtype, downcast(dtype, value)); }

// To so many significant bits, ties to even, for a magnitude below 2^100. This is Veltkamp's
// splitting. Its steps are of floats, and a GPU does twice as many of those as of integers.
float round_to_bits(float value, uint bits) {
    float spread = value * float((1u << 24u - bits) + 1u);
    return spread - (spread - value);
}

// Keeps the sign.
float zero_below(float value, float floor) {
    return uintBitsToFloat(floatBitsToUint(value) & (is_below(value, floor) ? SIGN : ~0u));
}

// arithmetic.subnormals.
float flush(float value) { return zero_below(value, uintBitsToFloat(SMALLEST_NORMAL)); }

// Of a finite f16, which is never below a floor unless it is zero. Otherwise NaN.
float read_f16_scale(uint bits) {
    uint finite = upcast_f16_magnitude(bits) | (bits << 16u & SIGN);
    return uintBitsToFloat((bits & F16_INFINITY) == F16_INFINITY ? NAN_F32 : finite);
}

// arithmetic.scale_floor and arithmetic.non_finite.
float read_scale(uint dtype, uint bits, float floor) {
    if (dtype == FLOAT16) return read_f16_scale(bits);
    float scale = upcast(dtype, bits);
    return is_finite(scale) ? zero_below(scale, floor) : nan();
}

// matmul.floor. Without float controls, a driver may take `factor - factor` for 0.
float read_factor(float factor) {
    return is_below(factor, FACTOR_FLOOR) ? 0.0 : is_finite(factor) ? factor : nan();
}

// rne(), for magnitudes below 2^22.
int nearest_integer(float value) { return floatBitsToInt(value + ROUNDER) - ROUNDER_BITS; }

// Within a few ulp, and different on each device. The build allows no other division or root.
float guess_reciprocal(float value) { return 1.0 / value; }

float guess_root(float value) { return sqrt(value); }

// a / b, correctly rounded, for a normal b and a quotient that does not overflow. An `a` or a
// quotient below the normal range gives zero.
//
// The device's own division only gives a guess of the 24-bit significand, which may be a hundred
// units off. The remainder is then small enough to be exact modulo 2^32, and corrects it.
float divide(float a, float b) {
    uint a_bits = magnitude_bits(a), b_bits = magnitude_bits(b);
    int dividend = int(a_bits & FRACTION | SMALLEST_NORMAL);
    int divisor = int(b_bits & FRACTION | SMALLEST_NORMAL);
    int doubled = int(dividend < divisor);
    dividend <<= doubled;
    float reciprocal = guess_reciprocal(float(divisor));
    int quotient = int(float(dividend) * reciprocal * float(SMALLEST_NORMAL));
    int remainder = (dividend << 23) - quotient * divisor;
    int error = nearest_integer(float(remainder) * reciprocal);
    remainder -= error * divisor;
    // No quotient of two 24-bit numbers lies halfway between two others.
    quotient += error + int(2 * remainder > divisor) - int(2 * remainder < -divisor);

    // The significand's leading bit adds the last 1 to the exponent.
    int exponent = int(a_bits >> 23u) - int(b_bits >> 23u) - doubled + 126;
    uint bits = a_bits < SMALLEST_NORMAL || exponent < 0 ? 0u : uint((exponent << 23) + quotient);
    return uintBitsToFloat(bits | (floatBitsToUint(a) ^ floatBitsToUint(b)) & SIGN);
}

// Correctly rounded, for +0 or a positive normal number, and corrected in the same way.
float square_root(float value) {
    uint bits = floatBitsToUint(value), exponent = (bits >> 23u) + 127u;
    // With an even exponent left over, the root of this times 2^23 has 24 bits.
    int square = int(bits & FRACTION | SMALLEST_NORMAL) << (exponent & 1u);
    float guess = guess_root(float(square) * float(SMALLEST_NORMAL));
    int root = int(guess), remainder = (square << 23) - root * root;
    root += nearest_integer(float(remainder) * guess_reciprocal(guess + guess));
    remainder = (square << 23) - root * root;
    root += int(remainder > root) - int(remainder <= -root);
    return bits == 0u ? 0.0 : uintBitsToFloat((exponent / 2u - 1u << 23u) + uint(root));
}
