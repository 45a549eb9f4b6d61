// What the matmul shaders share: their buffers, reading the operands, and the result
// (spec/operations/matmul.yaml).

// Whether x is aligned and K is whole steps, so that nothing needs a mask.
CONSTANT(0) bool X_WHOLE = false;
// Of the table in shared memory. With one to each bank, lookups never wait for each other.
CONSTANT(1) uint TABLE_COPIES = 1u;

// The dtypes of the result and the bias, or LATE_DTYPE for those in the arguments. That saves
// pipelines, and costs a microsecond.
CONSTANT(29) uint OUT_DTYPE = LATE_DTYPE;
CONSTANT(30) uint BIAS_DTYPE = LATE_DTYPE;

#define EACH_INPUT(DO) \
    DO(0, X_CODE) DO(1, X_SCALE) DO(2, X_SUM) DO(3, CODES) DO(4, FACTORS) DO(5, BIAS)
#define EACH_OUTPUT(DO) DO(6, OUT)
// The table is here and not a constant, so that formats share pipelines. Where blocks cross rows,
// `skipped` elements of the first lie before row 0.
#define ARGUMENTS \
    uint m, n, k, x_pitch, out_pitch, late_out_dtype, late_bias_dtype, tile_bytes, sub_scale_at, \
        minimum_at, sub_minimum_at, zero_point_at, skipped, scale_stride; \
    float product_factor; \
    uint table_words[4]
#include "memory.glsl"
#include "floats.glsl"
#include "tiles.glsl"

const bool WHOLE_ROW = X_BLOCK_ELEMS == 0u;
// The columns of a term. A whole row has no terms, and goes by chunks.
const uint TERM_ELEMS = LARGER(X_BLOCK_ELEMS, CHUNK_ELEMS), TERM_CHUNKS = TERM_ELEMS / CHUNK_ELEMS;

// matmul.order: the column at which a slice starts.
uint slice_start(uint slice) { return min(slice * CEIL_DIV(k, UNIT_ELEMS) / SLICES * UNIT_ELEMS, k); }

// Where a thread's next loads are, as an index into each buffer. An index is a sum over the bits of
// the row, the token and the column. So a thread carries one cursor through its loop, and reaches
// the other loads of a step by adding an offset that all threads share.
//
// Loads past N, M or K get whatever follows, up to the end of the window. Such rows and tokens are
// never stored, and such columns meet zeros of x.
struct Cursor {
    uint codes, scale, sub_scale, minimum, sub_minimum, zero_point;
};

uint field_offset(uint dtype, uint elems, uint row, uint column) {
    return value_word(row, column / elems, ITEM_BYTES(dtype), tile_bytes);
}

Cursor moved(Cursor c, uint row, uint column) {
    c.codes += quad_index(row, column / CHUNK_ELEMS, CEIL_DIV(k, CHUNK_ELEMS));
    c.scale += field_offset(SCALE_DTYPE, SCALE_ELEMS, row, column);
    c.sub_scale += field_offset(SUB_SCALE_DTYPE, SUB_SCALE_ELEMS, row, column);
    c.minimum += field_offset(MINIMUM_DTYPE, SCALE_ELEMS, row, column);
    c.sub_minimum += field_offset(SUB_MINIMUM_DTYPE, SUB_SCALE_ELEMS, row, column);
    c.zero_point += field_offset(ZERO_POINT_DTYPE, SCALE_ELEMS, row, column);
    return c;
}

Cursor cursor_at(uint row, uint column) {
    uvec4 fields = (starts[FACTORS] + uvec4(sub_scale_at, minimum_at, sub_minimum_at, zero_point_at)) / 4u;
    return moved(Cursor(starts[CODES] / 16u, starts[FACTORS] / 4u, fields.x, fields.y, fields.z, fields.w), row, column);
}

// To the next step. Where a block is longer than a step, only the block's last step moves its scale.
void advance(inout Cursor c, uint step, uint step_elems) {
    Cursor next = moved(c, 0u, step_elems), past_block = moved(c, 0u, SCALE_ELEMS);
    if (SCALE_ELEMS > step_elems && (step + step_elems) % SCALE_ELEMS == 0u) {
        next.scale = past_block.scale, next.minimum = past_block.minimum;
        next.zero_point = past_block.zero_point;
    }
    c = next;
}

// A row's codes in one chunk: as stored, or as 32 signed bytes.
struct Codes {
    uvec4 low, high;
};

Codes load_codes(Cursor c) {
    const uint SECOND = NIBBLES ? 0u : TILE_ROWS;
    uint quads = quad_index(CEIL_DIV(n, TILE_ROWS) * TILE_ROWS, 0u, CEIL_DIV(k, CHUNK_ELEMS));
    uint index = min(c.codes, starts[CODES] / 16u + quads - 1u - SECOND);
    return Codes(read_quad(CODES, index), NIBBLES ? uvec4(0u) : read_quad(CODES, index + SECOND));
}

// The words that hold a row's values. Nothing is done to them on loading, so that a shader can ask
// for them ahead of time without waiting.
struct StoredFactors {
    uint scale, sub_scale, minimum, sub_minimum, zero_point;
};

uint load_value(uint dtype, uint index) {
    if (dtype == ABSENT || WHOLE_ROW) return 0u;
    return read_word(FACTORS, min(index, (starts[FACTORS] + CEIL_DIV(n, TILE_ROWS) * tile_bytes) / 4u - 1u));
}

StoredFactors load_factors(Cursor c) {
    return StoredFactors(load_value(SCALE_DTYPE, c.scale), load_value(SUB_SCALE_DTYPE, c.sub_scale),
                         load_value(MINIMUM_DTYPE, c.minimum), load_value(SUB_MINIMUM_DTYPE, c.sub_minimum),
                         load_value(ZERO_POINT_DTYPE, c.zero_point));
}

// The cursors of x are single numbers: of 16 codes where X_WHOLE, and of a block.
uint x_offset(uint token, uint column) { return token * (x_pitch / 16u) + column / 16u; }
uint x_block(uint token, uint column) { return token * CEIL_DIV(k, TERM_ELEMS) + column / TERM_ELEMS; }

// 16 codes of x, at `offset`, which is that of this token and column.
uvec4 load_x(uint offset, uint token, uint column) {
    if (X_WHOLE) return read_quad(X_CODE, starts[X_CODE] / 16u + min(offset, x_offset(m, 0u) - 1u));
    return load_chunk(X_CODE, token * x_pitch + column, 16u, token < m ? valid_items(column, k, 16u) : 0u);
}

// The stored scale and sum of a block of x.
uvec2 load_x_factors(uint block) {
    block = min(block, x_block(m, 0u) - 1u);
    return WHOLE_ROW ? uvec2(0u) : uvec2(load_word(X_SCALE, block), HAS_MINIMUM ? load_word(X_SUM, block) : 0u);
}

// dx and the sum.
vec2 x_factors(uvec2 stored) {
    return vec2(read_factor(uintBitsToFloat(stored.x)), read_factor(uintBitsToFloat(stored.y)));
}

uint own_value(uint dtype, uint word, uint row) {
    return word >> 8u * value_byte(row, ITEM_BYTES(dtype)) & low_bits(8u * ITEM_BYTES(dtype));
}

// dw. The factor floor is far above the scale floor, so it alone decides what reads as zero, and no
// f16 but zero comes near it. The sign of a zero cannot reach a sum that starts at +0.
float weight_factor(uint scale, uint sub_scale) {
    const bool HALF = SCALE_DTYPE == FLOAT16;
    float dw = HALF ? read_scale(FLOAT16, scale) : widen(SCALE_DTYPE, scale);
    if (HAS_SUB_SCALE) dw *= float(sub_scale);
    if (TABLE_SIZE > 0u) dw *= product_factor;
    return HALF ? dw : read_factor(dw);
}

// dw and mw.
vec2 weight_factors(StoredFactors stored, uint row) {
    float mw = HAS_MINIMUM ? read_scale(MINIMUM_DTYPE, own_value(MINIMUM_DTYPE, stored.minimum, row)) : 0.0;
    if (HAS_SUB_MINIMUM) mw *= float(own_value(SUB_MINIMUM_DTYPE, stored.sub_minimum, row));
    return vec2(weight_factor(own_value(SCALE_DTYPE, stored.scale, row),
                              own_value(SUB_SCALE_DTYPE, stored.sub_scale, row)), mw);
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
void share_table(uint threads) {
    if (TABLE_SIZE == 0u) return;
    for (uint pair = gl_LocalInvocationIndex; pair < PAIRS; pair += threads) {
        uint levels = level_of(pair % 16u) | level_of(pair / 16u) << 8u;
        UNROLL for (uint i = 0u; i < TABLE_COPIES; ++i) {
            table_pairs[pair][(pair ^ i) % TABLE_COPIES] = levels;
        }
    }
    barrier();
}

uint look_up(uint codes, uint byte) {
    return table_pairs[bitfieldExtract(codes, int(8u * byte), 8)][gl_LocalInvocationIndex % TABLE_COPIES];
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
    return HAS_ZERO_POINT ? (bytes + (SIGNS - zero_point * 0x01010101u)) ^ SIGNS : bytes;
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

#define out_dtype (OUT_DTYPE == LATE_DTYPE ? late_out_dtype : OUT_DTYPE)
#define bias_dtype (BIAS_DTYPE == LATE_DTYPE ? late_bias_dtype : BIAS_DTYPE)

// From the sum of the slices. The brackets and roundings are the spec's.
uint result_bits(uint token, uint row, uint total) {
    // A sum from +0 is never -0, but a driver may drop the addition of a constant zero.
    float y = uintBitsToFloat(total == SIGN ? 0u : total), bias = 0.0;
    if (bias_dtype != ABSENT) bias = flush(widen(bias_dtype, load_item(BIAS, ITEM_BYTES(bias_dtype), row)));
    if (WHOLE_ROW) {  // matmul.whole_row_output
        float x_absmax = read_factor(uintBitsToFloat(load_word(X_SCALE, token)));
        float absmax = read_factor(uintBitsToFloat(load_word(FACTORS, row * scale_stride)));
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
    for (uint i = 0u; i < 4u; ++i) {
        bits = uvec4(bits.yzw, result_bits(token, row + min(i, valid - 1u), bits.x));
    }
    if (bytes == 2u) bits.xy = bits.xz | bits.yw << 16u;
    store_chunk(OUT, (token * out_pitch + row) * bytes, 4u * bytes, bits, valid * bytes);
}
