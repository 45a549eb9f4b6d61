// What the dequantize shaders share: factors, values and stores (dequantize.value).
//
// A shader names the slot of each field, and defines SPANS, the number of factors that a workgroup
// shares, and ODD_CODE_BIT, the bit at which it leaves the odd codes of a run.

CONSTANT(0) uint OUT_DTYPE = FLOAT32;

const uint OUT_BYTES = ITEM_BYTES(OUT_DTYPE), QUAD_ELEMS = 16u / OUT_BYTES;
// A result is kept at the top of a word, where rounding leaves a bf16.
const uint TOP_SHIFT = 32u - 8u * OUT_BYTES;

struct Factors {
    float scale, minimum;
    uint zero_point;
};

shared float table[SHARED_WORDS(TABLE_SIZE)], scales[SPANS];
shared float minimums[SHARED_WORDS(HAS_MINIMUM ? SPANS : 0u)];
shared uint zero_points[SHARED_WORDS(HAS_ZERO_POINT ? SPANS : 0u)];

uint stored_bits(uint slot, Field f, uint sub_block) {
    return load_field(slot, f,
                      SUB_BLOCK_ELEMS == 0u ? sub_block : sub_block / (f.elems / SUB_BLOCK_ELEMS));
}

float load_scale(uint line, uint sub_block) {
    uint bits = stored_bits(SCALE, SCALE_FIELD, sub_block);
    if (E4M3_SCALES) return under_row_scale(bits, load_word(ROW_SCALE, line));
    if (NESTED) {
        return nested_scale(uintBitsToFloat(load_word(LOOKUP, bits)),
                            load_word(NESTED_SCALE, (skipped_blocks + sub_block) / OUTER_BLOCKS),
                            load_word(NESTED_OFFSET, 0u));
    }
    return UE8M0_SCALES ? read_scale(FLOAT32, upcast_ue8m0(bits), SCALE_FLOOR)
                        : read_scale(SCALE_DTYPE, bits, SCALE_FLOOR);
}

// Sub-blocks are counted through all lines.
Factors load_factors(uint line, uint sub_block) {
    Factors f = Factors(load_scale(line, sub_block), 0.0, 0u);
    if (HAS_SUB_SCALE) {
        uint bits = stored_bits(SUB_SCALE, SUB_SCALE_FIELD, sub_block);
        f.scale *= SUB_SCALE_OFFSET > 0u ? float(int(bits - SUB_SCALE_OFFSET))
                                         : upcast(SUB_SCALE_DTYPE, bits);
    }
    if (HAS_MINIMUM) {
        f.minimum =
            read_scale(MINIMUM_DTYPE, stored_bits(MINIMUM, MINIMUM_FIELD, sub_block), SCALE_FLOOR);
        if (HAS_SUB_MINIMUM)
            f.minimum *= float(stored_bits(SUB_MINIMUM, SUB_MINIMUM_FIELD, sub_block));
        // So that the scale alone tells whether the values are NaN.
        if (is_nan(f.minimum)) f.scale = nan();
    }
    if (HAS_ZERO_POINT)
        f.zero_point = stored_bits(ZERO_POINT, ZERO_POINT_FIELD, sub_block) & LARGEST_CODE;
    return f;
}

void share_factors(uint span, Factors f) {
    scales[span] = f.scale;
    if (HAS_MINIMUM) minimums[span] = f.minimum;
    if (HAS_ZERO_POINT) zero_points[span] = f.zero_point;
}

Factors shared_factors(uint span) {
    return Factors(scales[span], HAS_MINIMUM ? minimums[span] : 0.0,
                   HAS_ZERO_POINT ? zero_points[span] : 0u);
}

// This thread's entry of `table`, if it has one.
float load_own_level() {
    uint own = gl_LocalInvocationIndex;
    if (own >= TABLE_SIZE) return 0.0;
    return TABLE_SIZE > MOST_TABLE_SIZE ? uintBitsToFloat(load_word(LOOKUP, own)) : TABLE(own);
}

// Of a code that starts at `bit`. It goes into a rounder whose unit is that bit, and subtracting
// that also takes off the offset or the zero point, and 128 from a signed code's complement.
float level_of(uint code, uint bit, uint zero_point) {
    if (TABLE_SIZE > 0u) return table[code >> bit];
    const uint FLIP = CODE_DTYPE == INT8 ? 0x80u : 0u;
    uint rounder = uint(ROUNDER_BITS) - (bit << 23u);
    // A dispatch has one row of workgroups. Adding its number keeps the rounder in a register, so
    // that one instruction can mask the code and insert it.
    return uintBitsToFloat(code ^ (rounder | FLIP << bit) + gl_WorkGroupID.y) -
           uintBitsToFloat(rounder + (FLIP + OFFSET + zero_point << bit));
}

float decode(uint code, uint bit, Factors f) {
    float level = level_of(code, bit, f.zero_point);
    float value =
        HAS_DIVISOR ? (level * (f.scale * DIVISOR_BEFORE)) * DIVISOR_AFTER : level * f.scale;
    return !HAS_MINIMUM ? value : ADDS_MINIMUM ? value + f.minimum : value - f.minimum;
}

// An f16 scale keeps every value far from overflow.
const bool MODERATE_BF16 = OUT_DTYPE == BFLOAT16 && SCALE_DTYPE == FLOAT16;

// For a scale that is not NaN.
void decode_run(uint codes[RUN], Factors f, out uint bits[RUN]) {
    float values[RUN], sum = 0.0;
    UNROLL for (uint i = 0u; i < RUN; ++i) {
        values[i] = decode(codes[i], i % 2u * ODD_CODE_BIT, f);
        sum += values[i];
        bits[i] = MODERATE_BF16 ? floatBitsToUint(round_to_bits(values[i], 8u))
                                : downcast_number(OUT_DTYPE, values[i]) << TOP_SHIFT;
    }
    // No encoder writes a level that is NaN, so one test of the sum serves the run.
    [[dont_flatten]] if (HAS_NAN_LEVELS && is_nan(sum)) {
        UNROLL for (uint i = 0u; i < RUN; ++i)
            bits[i] = downcast(OUT_DTYPE, values[i]) << TOP_SHIFT;
    }
}

// `first` counts the elements of the output.
void store_run(uint first, uint valid, uint bits[RUN], bool all_nan) {
    UNROLL for (uint done = 0u; done < RUN; done += QUAD_ELEMS) {
        uvec4 chunk = uvec4(0u);
        UNROLL for (uint i = 0u; i < QUAD_ELEMS; ++i)
            chunk[i * OUT_BYTES / 4u] += bits[done + i] >> (i % 2u == 0u ? TOP_SHIFT : 0u);
        if (all_nan) chunk = uvec4(nan_bits(OUT_DTYPE) * (OUT_BYTES == 2u ? 0x10001u : 1u));
        store_chunk(OUT, (first + done) * OUT_BYTES, 16u, chunk,
                    valid_items(done, valid, QUAD_ELEMS) * OUT_BYTES);
    }
}
