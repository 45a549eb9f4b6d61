// Scales that are not stored as floats.

// The byte is an f32's exponent, so 0 gives zero and 255 an infinity.
uint upcast_ue8m0(uint byte) { return byte << 23u; }

// Of a byte that is not NaN. It is the upper bits of an f16 that is 2^8 times too small.
float upcast_e4m3(uint byte) {
    return upcast(FLOAT16, (byte & 0x7fu) << 7u | byte >> 7u << 15u) * 256.0;
}

// Of +0 or a positive normal E4M3 level, whose exponent has a bias of 7.
uint e4m3_byte(float level) { return uint(max((floatBitsToInt(level) >> 20) - (127 - 7 << 3), 0)); }

// dequantize.row_scale, from the bits of both scales.
float under_row_scale(uint byte, uint row_scale) {
    float scale = upcast_e4m3(byte) * read_scale(FLOAT32, row_scale, SCALE_FLOOR);
    return read_scale(FLOAT32, (byte & 0x7fu) == 0x7fu ? NAN_F32 : floatBitsToUint(scale),
                      SCALE_FLOOR);
}

// dequantize.nested, from the level of a scale's code and the bits of the two nested planes.
float nested_scale(float level, uint outer_scale, uint offset) {
    float scale = level * read_scale(FLOAT32, outer_scale, NESTED_SCALE_FLOOR) +
                  read_scale(FLOAT32, offset, SCALE_FLOOR);
    return is_below(scale, SCALE_FLOOR) ? 0.0 : is_finite(scale) ? scale : nan();
}
