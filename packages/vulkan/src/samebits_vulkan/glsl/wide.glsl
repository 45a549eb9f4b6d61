// Unsigned numbers of 64 bits as two words, the low one first, since a device may have no wider
// type.

uvec2 widen(uint number) { return uvec2(number, 0u); }

bool is_less(uvec2 a, uvec2 b) { return a.y < b.y || (a.y == b.y && a.x < b.x); }

uvec2 plus(uvec2 a, uvec2 b) {
    uint carry, low = uaddCarry(a.x, b.x, carry);
    return uvec2(low, a.y + b.y + carry);
}

uvec2 minus(uvec2 a, uvec2 b) { return uvec2(a.x - b.x, a.y - b.y - uint(a.x < b.x)); }

uvec2 times(uint a, uint b) {
    uvec2 product;
    umulExtended(a, b, product.y, product.x);
    return product;
}

// (a * b) >> 64.
uvec2 high_product(uvec2 a, uvec2 b) {
    uvec2 middle = plus(times(a.y, b.x), widen(times(a.x, b.x).y));
    uint carried = plus(times(a.x, b.y), widen(middle.x)).y;
    return plus(plus(times(a.y, b.y), widen(middle.y)), widen(carried));
}

// Correctly rounded, below 2^63. The last of the 31 bits that are kept stands for all those
// dropped.
float to_float(uvec2 number) {
    uint shift = number.y == 0u ? number.x >> 31u : findMSB(number.y) + 2u;
    uint kept = shift == 0u ? number.x : rest_left(number.y, shift % 32u) | number.x >> shift % 32u;
    kept = (shift == 32u ? number.y : kept) | uint((number.x & low_bits(shift)) != 0u);
    return float(int(kept)) * uintBitsToFloat(127u + shift << 23u);
}
