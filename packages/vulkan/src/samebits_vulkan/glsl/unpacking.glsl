// From what a matmul shader loaded to a term's operands: signed bytes, and float factors.

// dx and the sum.
vec2 x_factors(uvec2 stored) {
    return vec2(read_factor(uintBitsToFloat(stored.x)), read_factor(uintBitsToFloat(stored.y)));
}

uint own_value(uint dtype, uint word, uint row) {
    return word >> 8u * value_byte(row, ITEM_BYTES(dtype)) & low_bits(8u * ITEM_BYTES(dtype));
}

// What nested scales decode by.
shared float nested_levels[NESTED ? 256u : 1u];
uint nested_offset;

// dw. The factor floor is far above the scale floor, so it alone decides what reads as zero, and no
// f16 but zero comes near it. The sign of a zero cannot reach a sum that starts at +0.
float weight_factor(uint scale, uint sub_scale, uint outer_scale) {
    const bool HALF = SCALE_DTYPE == FLOAT16;
    float dw = NESTED         ? nested_scale(nested_levels[scale], outer_scale, nested_offset)
               : UE8M0_SCALES ? uintBitsToFloat(upcast_ue8m0(scale))
               : HALF         ? read_f16_scale(scale)
                              : upcast(SCALE_DTYPE, scale);
    if (HAS_SUB_SCALE) dw *= upcast(SUB_SCALE_DTYPE, sub_scale);
    if (TABLE_SIZE > 0u) dw *= product_factor;
    return HALF ? dw : read_factor(dw);
}

// dw and mw.
vec2 weight_factors(StoredFactors stored, uint row) {
    uint minimum = own_value(MINIMUM_DTYPE, stored.minimum, row);
    float mw = HAS_MINIMUM ? read_scale(MINIMUM_DTYPE, minimum, SCALE_FLOOR) : 0.0;
    if (ADDS_MINIMUM) mw = uintBitsToFloat(floatBitsToUint(mw) ^ SIGN);
    if (HAS_SUB_MINIMUM) mw *= float(own_value(SUB_MINIMUM_DTYPE, stored.sub_minimum, row));
    return vec2(
        weight_factor(own_value(SCALE_DTYPE, stored.scale, row),
                      own_value(SUB_SCALE_DTYPE, stored.sub_scale, row), stored.outer_scale),
        mw);
}

uint zero_point_of(StoredFactors stored, uint row) {
    return own_value(ZERO_POINT_DTYPE, stored.zero_point, row) & LARGEST_CODE;
}

// matmul.table, for the two codes of each possible byte.
const uint PAIRS = 256u;
shared uint table_pairs[TABLE_SIZE > 0u ? PAIRS : 1u][TABLE_COPIES];

uint level_of(uint code) {
    uint word = code < 8u ? (code < 4u ? table_words[0] : table_words[1])
                          : (code < 12u ? table_words[2] : table_words[3]);
    return word >> code % 4u * 8u & 0xffu;
}

// Every thread must call it.
void share_tables(uint threads) {
    if (TABLE_SIZE == 0u && !NESTED) return;
    if (NESTED) {
        nested_offset = load_word(OUTER, 0u);
        for (uint code = gl_LocalInvocationIndex; code < nested_levels.length(); code += threads)
            nested_levels[code] = uintBitsToFloat(load_word(LOOKUP, code));
    }
    for (uint pair = gl_LocalInvocationIndex; TABLE_SIZE > 0u && pair < PAIRS; pair += threads) {
        uint levels = level_of(pair % 16u) | level_of(pair / 16u) << 8u;
        UNROLL for (uint i = 0u; i < TABLE_COPIES; ++i) {
            table_pairs[pair][(pair ^ i) % TABLE_COPIES] = levels;
        }
    }
    barrier();
}

uint look_up(uint codes, uint byte) {
    return table_pairs[bitfieldExtract(codes, int(8u * byte), 8)]
                      [gl_LocalInvocationIndex % TABLE_COPIES];
}

// Four codes less their zero point or the format's offset, as signed bytes. With 128 added to each
// byte, none borrows from its neighbour.
uint centred(uint bytes, uint zero_point) {
    const uint SIGNS = 0x80808080u;
    uint zero = HAS_ZERO_POINT ? zero_point : OFFSET;
    return HAS_ZERO_POINT || OFFSET > 0u ? (bytes + (SIGNS - zero * 0x01010101u)) ^ SIGNS : bytes;
}

// Eight 4-bit codes as two words of signed bytes.
uvec2 unpack_word(uint codes, uint zero_point) {
    if (TABLE_SIZE > 0u) {
        return uvec2(look_up(codes, 1u) * 0x10000u + look_up(codes, 0u),
                     look_up(codes, 3u) * 0x10000u + look_up(codes, 2u));
    }
    return uvec2(centred(codes & 0x0f0f0f0fu, zero_point),
                 centred(codes >> 4u & 0x0f0f0f0fu, zero_point));
}

Codes unpack(Codes stored, uint zero_point) {
    if (NIBBLES) {
        return Codes(
            uvec4(unpack_word(stored.low.x, zero_point), unpack_word(stored.low.y, zero_point)),
            uvec4(unpack_word(stored.low.z, zero_point), unpack_word(stored.low.w, zero_point)));
    }
    UNROLL for (uint i = 0u; i < 4u; ++i) {
        stored.low[i] = centred(stored.low[i], zero_point);
        stored.high[i] = centred(stored.high[i], zero_point);
    }
    return stored;
}
