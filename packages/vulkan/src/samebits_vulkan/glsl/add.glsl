// add, whose result is yet to be rounded to `dtype`.

float add(float a, float b) {
    a = flush(a), b = flush(b);
    // A device that flushes a subnormal sum need not keep its sign, which is the larger term's.
    float sum = a + b, larger = magnitude_bits(a) > magnitude_bits(b) ? a : b;
    bool is_tiny = magnitude_bits(sum) < SMALLEST_NORMAL && magnitude_bits(a) != magnitude_bits(b);
    return is_tiny ? uintBitsToFloat(floatBitsToUint(larger) & SIGN) : sum;
}

vec4 add(uint dtype, vec4 a, vec4 b) {
    // Beside a term this large, a subnormal one vanishes, and the sum is normal or zero.
    const float LARGE = 1.0e-30;
    vec4 larger = max(abs(a), abs(b));
    if (dtype == FLOAT16 || min(min(larger.x, larger.y), min(larger.z, larger.w)) > LARGE)
        return a + b;
    ONE_BY_ONE(add, a, b);
    return a;
}
