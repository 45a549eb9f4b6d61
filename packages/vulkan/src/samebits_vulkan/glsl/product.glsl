// What the matmul shaders share: their buffers, reading the operands, and the result
// (spec/operations/matmul.yaml).

// Whether x is aligned and K is whole steps, so that nothing needs a mask.
CONSTANT(0) bool X_WHOLE = false;
// Of the table in shared memory. With one to each bank, lookups never wait for each other.
CONSTANT(1) uint TABLE_COPIES = 1u;

#define EACH_INPUT(DO) \
    DO(0, X_CODE) DO(1, X_SCALE) DO(2, X_SUM) DO(3, CODES) DO(4, FACTORS) DO(5, BIAS)
#define EACH_OUTPUT(DO) DO(6, OUT)
// What costs nothing to read at run time is here and not a constant, so that formats and calls
// share pipelines. A block has 2^block_shift elements, and `skipped` of the first lie before row 0.
#define ARGUMENTS                                                                            \
    uint m, n, k, x_pitch, out_pitch, out_dtype, bias_dtype, tile_bytes, sub_scale_at,      \
        minimum_at, sub_minimum_at, zero_point_at, block_shift, skipped, scale_stride;      \
    float product_factor;                                                                    \
    uint table_words[4]
#include "memory.glsl"
#include "floats.glsl"
#include "tiles.glsl"

const bool WHOLE_ROW = X_BLOCK_ELEMS == 0u;
// The columns of a term. A whole row has no terms, and goes by chunks.
const uint TERM_ELEMS = LARGER(X_BLOCK_ELEMS, CHUNK_ELEMS), TERM_CHUNKS = TERM_ELEMS / CHUNK_ELEMS;

// matmul.order: the column at which a slice starts.
uint slice_start(uint slice) { return min(slice * CEIL_DIV(k, UNIT_ELEMS) / SLICES * UNIT_ELEMS, k); }

// Past K, loads go to the last column instead, and their values meet zeros.
uint within_k(uint column) { return X_WHOLE ? column : min(column, k - 1u); }

// 16 codes of x.
uvec4 load_x(uint token, uint column) {
    uint offset = token * x_pitch + column;
    return X_WHOLE ? read_aligned(X_CODE, address_of(X_CODE, offset), 16u)
                   : load_chunk(X_CODE, offset, 16u, valid_items(column, k, 16u));
}

// The stored scale and sum of the block of x that holds `column`.
uvec2 load_x_factors(uint token, uint column) {
    uint block = token * CEIL_DIV(k, TERM_ELEMS) + within_k(column) / TERM_ELEMS;
    return uvec2(load_item(X_SCALE, 4u, block), HAS_MINIMUM ? load_item(X_SUM, 4u, block) : 0u);
}

// dx and the sum.
vec2 x_factors(uvec2 stored) {
    return vec2(read_factor(uintBitsToFloat(stored.x)), read_factor(uintBitsToFloat(stored.y)));
}

// A row's codes in one chunk: as stored, or as 32 signed bytes.
struct Codes {
    uvec4 low, high;
};

Codes load_codes(uint row, uint column) {
    uint index = quad_index(row, within_k(column) / CHUNK_ELEMS, 0u, CEIL_DIV(k, CHUNK_ELEMS));
    uint address = address_of(CODES, 16u * index);
    return Codes(read_aligned(CODES, address, 16u),
                 NIBBLES ? uvec4(0u) : read_aligned(CODES, address + 16u * TILE_ROWS, 16u));
}

// Loading is kept apart from using, so that a shader can ask for these ahead of time.
struct StoredFactors {
    uint scale, sub_scale, minimum, sub_minimum, zero_point;
};

uint load_value(uint dtype, uint field_at, uint row, uint value) {
    uint bytes = ITEM_BYTES(dtype);
    return dtype == ABSENT ? 0u : load_item(FACTORS, bytes, value_index(row, value, bytes, field_at, tile_bytes));
}

StoredFactors load_factors(uint row, uint column) {
    // With sub-blocks the size is a constant, so that one load serves all of a block's.
    uint block = HAS_SUB_SCALE ? within_k(column) / LARGER(SCALE_ELEMS, 1u) : within_k(column) >> block_shift;
    uint sub_block = within_k(column) / SUB_SCALE_ELEMS;
    return StoredFactors(load_value(SCALE_DTYPE, 0u, row, block),
                         load_value(SUB_SCALE_DTYPE, sub_scale_at, row, sub_block),
                         load_value(MINIMUM_DTYPE, minimum_at, row, block),
                         load_value(SUB_MINIMUM_DTYPE, sub_minimum_at, row, sub_block),
                         load_value(ZERO_POINT_DTYPE, zero_point_at, row, block));
}

// dw and mw. The factor floor is far above the scale floor, so it alone decides what reads as
// zero, and no f16 but zero comes near it. The sign of a zero cannot reach a sum that starts at +0.
vec2 weight_factors(StoredFactors stored) {
    const bool HALF = SCALE_DTYPE == FLOAT16;
    float dw = HALF ? read_scale(FLOAT16, stored.scale) : widen(SCALE_DTYPE, stored.scale);
    if (HAS_SUB_SCALE) dw *= float(stored.sub_scale);
    if (TABLE_SIZE > 0u) dw *= product_factor;
    float mw = HAS_MINIMUM ? read_scale(MINIMUM_DTYPE, stored.minimum) : 0.0;
    if (HAS_SUB_MINIMUM) mw *= float(stored.sub_minimum);
    return vec2(HALF ? dw : read_factor(dw), mw);
}

// matmul.table, for the two codes of each possible byte.
const uint PAIRS = 256u;
shared uint table_pairs[TABLE_SIZE > 0u ? PAIRS * TABLE_COPIES : 1u];

uint level_of(uint code) {
    uint word = code < 8u ? (code < 4u ? table_words[0] : table_words[1])
                          : (code < 12u ? table_words[2] : table_words[3]);
    return word >> code % 4u * 8u & 0xffu;
}

// Every thread must call it.
void share_table(uint threads) {
    if (TABLE_SIZE == 0u) return;
    for (uint pair = gl_LocalInvocationIndex; pair < PAIRS; pair += threads) {
        uint levels = level_of(pair % 16u) | level_of(pair / 16u) << 8u;
        UNROLL for (uint i = 0u; i < TABLE_COPIES; ++i) {
            table_pairs[pair * TABLE_COPIES + (pair ^ i) % TABLE_COPIES] = levels;
        }
    }
    barrier();
}

uint look_up(uint codes, uint byte) {
    uint pair = codes >> 8u * byte & 0xffu;
    return table_pairs[pair * TABLE_COPIES + gl_LocalInvocationIndex % TABLE_COPIES];
}

// Eight 4-bit codes as two words of signed bytes, less the zero point.
uvec2 unpack_word(uint codes, uint zero_point) {
    if (TABLE_SIZE > 0u) {
        return uvec2(look_up(codes, 1u) * 0x10000u + look_up(codes, 0u),
                     look_up(codes, 3u) * 0x10000u + look_up(codes, 2u));
    }
    uvec2 bytes = uvec2(codes, codes >> 4u) & 0x0f0f0f0fu;
    // With 128 added to each byte, none borrows from its neighbour.
    const uint SIGNS = 0x80808080u;
    return HAS_ZERO_POINT ? (bytes + (SIGNS - (zero_point & LARGEST_CODE) * 0x01010101u)) ^ SIGNS : bytes;
}

Codes unpack(Codes stored, uint zero_point) {
    if (!NIBBLES) return stored;
    return Codes(uvec4(unpack_word(stored.low.x, zero_point), unpack_word(stored.low.y, zero_point)),
                 uvec4(unpack_word(stored.low.z, zero_point), unpack_word(stored.low.w, zero_point)));
}

// matmul.term and matmul.minimum. `w` is (dw, mw) and `x` is (dx, sum).
float term_value(float dot, vec2 w, vec2 x) {
    float value = dot * (w.x * x.x);
    return HAS_MINIMUM ? value - w.y * x.y : value;
}

// Sums are kept as bits: of an int for a whole row, and of a float otherwise.
uvec4 add_sums(uvec4 a, uvec4 b) {
    return WHOLE_ROW ? a + b : floatBitsToUint(uintBitsToFloat(a) + uintBitsToFloat(b));
}

// From the sum of the slices. The brackets and roundings are the spec's.
uint result_bits(uint token, uint row, uint total) {
    // A sum from +0 is never -0, but a driver may drop the addition of a constant zero.
    float y = uintBitsToFloat(total == SIGN ? 0u : total), bias = 0.0;
    if (bias_dtype != ABSENT) bias = flush(widen(bias_dtype, load_item(BIAS, ITEM_BYTES(bias_dtype), row)));
    if (WHOLE_ROW) {  // matmul.whole_row_output
        float x_absmax = read_factor(uintBitsToFloat(load_item(X_SCALE, 4u, token)));
        float absmax = read_factor(uintBitsToFloat(load_item(FACTORS, 4u, row * scale_stride)));
        y = absmax * (x_absmax * (float(int(total)) * product_factor));
        if (bias_dtype != ABSENT) y = round_to(out_dtype, y), bias = round_to(out_dtype, bias);
    }
    return narrow(out_dtype, bias_dtype != ABSENT ? flush(y + bias) : y);
}

// For four rows from `row` on, as far as they and the token exist.
void store_results(uint token, uint row, uvec4 totals) {
    if (token >= m || row >= n) return;
    uint valid = min(n - row, 4u), bytes = ITEM_BYTES(out_dtype);
    // Each result enters at the top as its total leaves at the bottom.
    uvec4 bits = totals;
    [[dont_unroll]] for (uint i = 0u; i < 4u; ++i) {
        bits = uvec4(bits.yzw, result_bits(token, row + min(i, valid - 1u), bits.x));
    }
    if (bytes == 2u) bits.xy = bits.xz | bits.yw << 16u;
    store_chunk(OUT, (token * out_pitch + row) * bytes, 4u * bytes, bits, valid * bytes);
}
