// What the matmul shaders share: their buffers, a term, and the result (matmul.yaml).

// Whether x is aligned and K is whole steps, so that nothing needs a mask.
CONSTANT(0) bool X_WHOLE = false;
// Of the table in shared memory. With one to each bank, lookups never wait for each other.
CONSTANT(1) uint TABLE_COPIES = 1u;

// The dtypes of the result and the bias, and of x if it comes as floats in the place of its codes.
// LATE_DTYPE stands for a byte of `late_dtypes`. That saves pipelines, and makes each slower.
CONSTANT(28) uint X_DTYPE = ABSENT;
CONSTANT(29) uint OUT_DTYPE = LATE_DTYPE;
CONSTANT(30) uint BIAS_DTYPE = LATE_DTYPE;

#define EACH_INPUT(DO) \
    DO(0, X_CODE)      \
    DO(1, X_SCALE) DO(2, X_SUM_OR_LOOKUP) DO(3, CODES) DO(4, FACTORS) DO(5, BIAS) DO(6, OUTER)
#define EACH_OUTPUT(DO) DO(7, OUT)
// The table is here and not a constant, so that formats share pipelines. Where blocks cross rows,
// `skipped` elements of the first lie before row 0. With nested scales, that block is number
// `skipped_blocks` of the outer block `first_outer`.
//
// The k columns start at slice `first_slice` of a K of `units`. With a `slice_pitch`, the slices'
// sums are stored unadded, so many results apart (matmul.slice_sums).
#define ARGUMENTS                                                                               \
    uint m, n, k, first_slice, units, slice_pitch, x_pitch, out_pitch, late_dtypes, tile_bytes, \
        sub_scale_at, minimum_at, sub_minimum_at, zero_point_at, skipped, scale_stride,         \
        skipped_blocks, first_outer, last_outer;                                                \
    float product_factor;                                                                       \
    uint table_words[4]
#include "memory.glsl"
#include "floats.glsl"
#include "scales.glsl"
#include "tiles.glsl"

const uint X_SUM = X_SUM_OR_LOOKUP, LOOKUP = X_SUM_OR_LOOKUP;

const bool WHOLE_ROW = X_BLOCK_ELEMS == 0u;
// The columns of a term. A whole row has no terms, and goes by chunks.
const uint TERM_ELEMS = LARGER(X_BLOCK_ELEMS, CHUNK_ELEMS), TERM_CHUNKS = TERM_ELEMS / CHUNK_ELEMS;
// Where a sub-block is half of those, each half is a term with factors of its own (matmul.overlap).
#define PARTS TERMS_PER_BLOCK

// matmul.order: the column at which a slice starts.
uint slice_start(uint slice) {
    uint unit = (first_slice + slice) * units / SLICES - first_slice * units / SLICES;
    return min(unit * UNIT_ELEMS, k);
}

#include "cursors.glsl"
#include "unpacking.glsl"

// matmul.term and matmul.minimum. `w` is (dw, mw) and `x` is (dx, sum).
float term_value(float dot, vec2 w, vec2 x) {
    float value = dot * (w.x * x.x);
    return HAS_MINIMUM ? value - w.y * x.y : value;
}

// Sums are kept as bits: of an int for a whole row, and of a float otherwise.
uvec4 add_sums(uvec4 a, uvec4 b) {
    return WHOLE_ROW ? a + b : floatBitsToUint(uintBitsToFloat(a) + uintBitsToFloat(b));
}

#define LATE(early, byte) (early == LATE_DTYPE ? late_dtypes >> 8u * byte & 0xffu : early)
#define x_dtype LATE(X_DTYPE, 0u)
#define out_dtype LATE(OUT_DTYPE, 1u)
#define bias_dtype LATE(BIAS_DTYPE, 2u)

// Only f32 results can be sums of slices, so other pipelines need no code for those.
bool stores_slices() { return !WHOLE_ROW && out_dtype == FLOAT32 && slice_pitch > 0u; }

// A token's results are one part with all the slices, or a part for each.
uint stored_parts() { return stores_slices() ? out_pitch / slice_pitch : 1u; }
bool is_in_part(uint slice, uint part) { return !stores_slices() || slice == part; }

// From the sum of the slices. The brackets and roundings are the spec's.
uint result_bits(uint token, uint row, uint total) {
    // A sum from +0 is never -0, but a driver may drop the addition of a constant zero.
    float y = uintBitsToFloat(total == SIGN ? 0u : total), bias = 0.0;
    if (bias_dtype != ABSENT)
        bias = flush(upcast(bias_dtype, load_item(BIAS, ITEM_BYTES(bias_dtype), row)));
    if (WHOLE_ROW) {  // matmul.whole_row_output
        float x_absmax = read_factor(uintBitsToFloat(load_word(X_SCALE, token)));
        float absmax = read_factor(uintBitsToFloat(load_word(FACTORS, row * scale_stride)));
        y = absmax * (x_absmax * (float(int(total)) * product_factor));
        if (bias_dtype != ABSENT) y = round_to(out_dtype, y), bias = round_to(out_dtype, bias);
    }
    return downcast(out_dtype, bias_dtype != ABSENT ? flush(y + bias) : y);
}

// For four rows from `row` on, as far as they and the token exist.
void store_results(uint token, uint part, uint row, uvec4 totals) {
    if (token >= m || row >= n) return;
    uint valid = min(n - row, 4u), bytes = ITEM_BYTES(out_dtype);
    // Each result enters at the top as its total leaves at the bottom.
    uvec4 bits = totals;
    for (uint i = 0u; i < 4u; ++i) {
        bits = uvec4(bits.yzw, result_bits(token, row + min(i, valid - 1u), bits.x));
    }
    if (bytes == 2u) bits.xy = bits.xz | bits.yw << 16u;
    store_chunk(OUT, (token * out_pitch + part * slice_pitch + row) * bytes, 4u * bytes, bits,
                valid * bytes);
}
