// quantize, for the families that take a sub-block's elements in order: ggml's but for Q8_0. An
// item is a block, and one record. A batch of sub-blocks is transposed, so that each has a lane.
#include "fields.h"
#include "searches.h"
#include "source.h"

#define SUB_BLOCKS (BLOCK_ELEMS / SUB_BLOCK_ELEMS)
#define BATCH MAX(SUB_BLOCKS, LANES)
#define BATCH_VECTORS (BATCH / LANES)
#define BATCH_BLOCKS (BATCH / SUB_BLOCKS)
#define SEARCHES (FAMILY != PEAK && FAMILY != MIN_MAX)
#define SIGNED_SUB_SCALES (LOWEST_SUB_SCALE < 0)

typedef struct {
    Tensor w;
    Source x;
} Quantize;

// A value for each sub-block of a batch.
typedef union {
    f32v vectors[BATCH_VECTORS];
    float each[BATCH];
} Batch;

// A block's own fields are repeated for each of its sub-blocks.
typedef struct {
    Batch scale, minimum, sub_scale, sub_minimum;
    u8 codes[BATCH][SUB_BLOCK_ELEMS];
} Encoded;

typedef f32v Elements[BATCH_VECTORS][SUB_BLOCK_ELEMS];

// `code(i)` is element i of the sub-blocks of vector v, from 0 to 255.
#define PUT_CODES(code)                                                                   \
    for (int first = 0; first < SUB_BLOCK_ELEMS; first += 4) {                            \
        i32v quad = 0;                                                                    \
        UNROLL for (int i = first; i < first + 4; ++i) quad |= (code) << 8 * (i - first); \
        EACH(lane, LANES) WRITE(&to->codes[v * LANES + lane][first], quad[lane]);         \
    }

// The operand is from 0 up, unless the block is zero or not finite.
INLINE i32v truncated(f32v x, f32v step) {
    return CONVERT(clamp(x * (1.0f / step) + (ZERO_CODE + 0.5f), 0, LARGEST_CODE), i32v);
}

INLINE void encode_peak(const f32v* x, int v, i32v is_zero, Encoded* to) {
    const f32v step = peak_of(x) / (float)-ZERO_CODE;
    to->scale.vectors[v] = is_zero ? -0.0f : step;
    PUT_CODES(is_zero ? ZERO_CODE : truncated(x[i], step));
}

// quantize.min_max.
INLINE void encode_min_max(const f32v* x, int v, i32v is_zero, Encoded* to) {
    f32v low = x[0], high = x[0];
    EACH_ELEMENT low = smaller(x[i], low), high = larger(x[i], high);
    const i32v is_flat = is_zero | (high - low < BLOCK_FLOOR);
    const f32v step = is_flat ? 0.0f : (high - low) / LARGEST_CODE;
    to->scale.vectors[v] = step, to->minimum.vectors[v] = low;
    PUT_CODES(is_flat ? 0 : truncated(x[i] - low, step));
}

INLINE f32v reciprocal(f32v x) { return x == 0 ? 0.0f : 1.0f / x; }

// Turns each sub-block's factor into a multiple of its block's.
INLINE void share_factor(Batch* factor, Batch* multiples) {
    Batch largest;
    for (int start = 0; start < BATCH; start += SUB_BLOCKS) {
        float found = 0;
        for (int s = start; s < start + SUB_BLOCKS; ++s) {
            const float own = factor->each[s];
            if (SIGNED_SUB_SCALES ? __builtin_fabsf(own) > __builtin_fabsf(found) : own > found)
                found = own;
        }
        for (int s = start; s < start + SUB_BLOCKS; ++s) largest.each[s] = found;
    }
    for (int v = 0; v < BATCH_VECTORS; ++v) {
        const f32v top = largest.vectors[v];
        const float extreme = SIGNED_SUB_SCALES ? LOWEST_SUB_SCALE : HIGHEST_SUB_SCALE;
        const f32v inverse = FAMILY == TABLE_SEARCH ? 1.0f / (top / extreme) : extreme / top;
        const f32v scaled =
            clamp(inverse * factor->vectors[v], LOWEST_SUB_SCALE, HIGHEST_SUB_SCALE);
        const f32v shared =
            FAMILY == PEAK_SEARCH || FAMILY == CODE_SEARCH ? 1.0f / inverse : top / extreme;
        multiples->vectors[v] = top == 0 ? 0.0f : rne(scaled);
        factor->vectors[v] = FAMILY == TABLE_SEARCH ? shared : top == 0 ? 0.0f : shared;
    }
}

INLINE f32v as_stored(Field field, f32v value) {
    return upcast(downcast(value, field.dtype), field.dtype);
}

INLINE void encode_by_search(Elements x, Encoded* to) {
    Fit fits[BATCH_VECTORS];
    Elements levels;
    ROLLED for (int v = 0; v < BATCH_VECTORS; ++v) {
        EACH_ELEMENT x[v][i] = floored(x[v][i], ELEMENT_FLOOR);
        fits[v] = FAMILY == RANGE_SEARCH  ? range_search(x[v])
                  : FAMILY == CODE_SEARCH ? code_search(x[v], levels[v])
                                          : peak_search(x[v]);
        to->scale.vectors[v] = fits[v].scale, to->minimum.vectors[v] = -fits[v].low;
    }
    if (SUB_SCALE.bits) share_factor(&to->scale, &to->sub_scale);
    if (MINIMUM.bits) share_factor(&to->minimum, &to->sub_minimum);
    ROLLED for (int v = 0; v < BATCH_VECTORS; ++v) {
        if (FAMILY == TABLE_SEARCH) {  // Its codes come from the scale before that is rounded.
            const f32v multiple = SUB_SCALE.bits ? to->sub_scale.vectors[v] : 1.0f;
            const f32v inverse = reciprocal(to->scale.vectors[v] * multiple);
            PUT_CODES(rne_int(nearest(inverse * x[v][i], false)));
            continue;
        }
        const Fit fit = fits[v];
        const f32v step = as_stored(SCALE, to->scale.vectors[v]) * to->sub_scale.vectors[v];
        f32v minimum = 0;
        if (MINIMUM.bits)
            minimum = as_stored(MINIMUM, to->minimum.vectors[v]) * to->sub_minimum.vectors[v];
        // A sub-block of zeros gets the code 0, and not that of the level 0.
        const i32v offset = fit.inverse == 0 ? 0 : (i32v)ZERO_CODE;
#define BEST (FAMILY == CODE_SEARCH ? levels[v][i] : fit.inverse * (x[v][i] - fit.origin))
        PUT_CODES(rne_int(level_of(step == 0 ? BEST : (x[v][i] + minimum) / step)) + offset);
    }
}

INLINE void pack_multiples(Field field, const Tensor* w, i64 block, const float* multiples,
                           int offset) {
    u8 values[SUB_BLOCKS];
    for (int s = 0; s < SUB_BLOCKS; ++s) values[s] = (i32)multiples[s] + offset;
    pack(field, w, block * SUB_BLOCKS, SUB_BLOCKS, values, true);
}

// arithmetic.non_finite is decided here.
INLINE void write_record(const Tensor* w, i64 block, const Encoded* from, int start,
                         const Batch* amax) {
    const float scale = from->scale.each[start],
                minimum = MINIMUM.bits ? from->minimum.each[start] : 0;
    bool finite =
        is_finite(round_to(scale, SCALE.dtype)) && is_finite(round_to(minimum, MINIMUM.dtype));
    for (int s = start; s < start + SUB_BLOCKS; ++s)
        finite &= SEARCHES ? amax->each[s] <= SEARCH_CEILING : is_finite(amax->each[s]);
    __builtin_memset(record_of(SCALE, w, block), 0, SCALE.record_bytes);
    store_one(float_place(SCALE, w, block), 0, finite ? scale : NAN);
    if (MINIMUM.bits) store_one(float_place(MINIMUM, w, block), 0, finite ? minimum : NAN);
    if (!finite) return;
    pack(CODE, w, block * BLOCK_ELEMS, BLOCK_ELEMS,
         (const u8*)from->codes + start * SUB_BLOCK_ELEMS, false);
    // Only a table search has a zero block that is not zero bytes.
    const int offset = FAMILY == TABLE_SEARCH || scale != 0 ? SUB_SCALE_OFFSET : 0;
    if (SUB_SCALE.bits) pack_multiples(SUB_SCALE, w, block, from->sub_scale.each + start, offset);
    if (SUB_MINIMUM.bits) pack_multiples(SUB_MINIMUM, w, block, from->sub_minimum.each + start, 0);
}

KERNEL(quantize, Quantize) {
    const Tensor w = a->w;
    float buffer[BATCH * SUB_BLOCK_ELEMS + LANES] = {};
    for (i64 block = first; block < end; block += BATCH_BLOCKS) {
        const i64 count = MIN(end - block, BATCH_BLOCKS);
        gather(&a->x, block * BLOCK_ELEMS, count * BLOCK_ELEMS, buffer);
        Elements x;
        Batch amax;
        Encoded encoded;
        ROLLED for (int v = 0; v < BATCH_VECTORS; ++v) {
            const float* rows = buffer + v * LANES * SUB_BLOCK_ELEMS;
            ROLLED for (int i = 0; i < SUB_BLOCK_ELEMS; i += 4) {
                transpose(rows + i, SUB_BLOCK_ELEMS * sizeof(float), (i32v*)&x[v][i]);
            }
            i32v peaks = 0;
            EACH_ELEMENT peaks = track_amax(peaks, x[v][i]);
            amax.vectors[v] = (f32v)peaks;
            if (FAMILY == PEAK) encode_peak(x[v], v, (f32v)peaks < BLOCK_FLOOR, &encoded);
            if (FAMILY == MIN_MAX) encode_min_max(x[v], v, (f32v)peaks < BLOCK_FLOOR, &encoded);
        }
        if (SEARCHES) encode_by_search(x, &encoded);
        ROLLED for (int b = 0; b < count; ++b)
            write_record(&w, block + b, &encoded, b * SUB_BLOCKS, &amax);
    }
}
