// Scales that are not stored as floats.

// The byte is an f32's exponent, so 0 gives zero and 255 an infinity.
uint upcast_ue8m0(uint byte) { return byte << 23u; }

// dequantize.nested, from the level of a scale's code and the bits of the two nested planes.
float nested_scale(float level, uint outer_scale, uint offset) {
    float scale = level * read_scale(FLOAT32, outer_scale, NESTED_SCALE_FLOOR) +
                  read_scale(FLOAT32, offset, SCALE_FLOOR);
    return is_below(scale, SCALE_FLOOR) ? 0.0 : is_finite(scale) ? scale : nan();
}
