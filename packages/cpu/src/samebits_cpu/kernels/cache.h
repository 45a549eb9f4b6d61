// The paged cache (write_cache.layout), and how a head is quantized for it (write_cache.codes).
#pragma once
#include "floats.h"

#define HEAD_VECTORS (HEAD / LANES)

typedef struct {
    i8* data;
    i64 pages, heads, page_size;
} Cache;

// From one slot on. A value's elements are page_size apart.
typedef struct {
    i8 *high, *low, *values;
    float *dk, *dv;
} Entry;

INLINE Entry entry_at(Cache cache, i64 page, i64 head, i64 slot) {
    const i64 part = cache.page_size * HEAD;
    i8* start = cache.data + (page * cache.heads + head) * (3 * part + 8 * cache.page_size);
    float* steps = (float*)(start + 3 * part) + slot;
    return (Entry){start + slot * HEAD, start + part + slot * HEAD, start + 2 * part + slot, steps,
                   steps + cache.page_size};
}

// Gives the step, or NaN for a head that counts as not finite. `fraction` is 256 for 16 bits.
OUTLINE float quantize_head(Floats x, i64 at, int fraction, i32v codes[HEAD_VECTORS]) {
    f32v values[HEAD_VECTORS];
    i32v peaks = 0;
    for (int v = 0; v < HEAD_VECTORS; ++v)
        peaks = track_amax(peaks, values[v] = load(x, at + v * LANES, LANES));
    const float amax = amax_of(peaks), factor = (float)(ATTENTION_LIMIT * fraction) / amax;
    const float step = amax < ATTENTION_AMAX_CEILING
                           ? floored_one(amax / ATTENTION_LIMIT, ATTENTION_FACTOR_FLOOR)
                           : NAN;
    for (int v = 0; v < HEAD_VECTORS; ++v) codes[v] = step > 0 ? rne_int(values[v] * factor) : 0;
    return step;
}

INLINE i32v high_byte(i32v codes) { return (codes + 128) >> 8; }

// The signed bytes for which a code is 256 * high + low.
INLINE void write_bytes(i32v codes, i8* high, i8* low) {
    WRITE(high, CONVERT(high_byte(codes), u8n));
    WRITE(low, CONVERT(codes, u8n));
}
