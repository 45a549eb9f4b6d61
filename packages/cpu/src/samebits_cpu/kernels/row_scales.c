// The G of quantize.scaled_minifloat, which must be known before any block is encoded.
#include "source.h"

#define BUFFER_ELEMS 4096

typedef struct {
    float* row_scales;
    i64 rows, row_elems;
    Source x;
} RowScales;

// An item is a row, whose amax waits in the place of its scale.
KERNEL(measure_rows, RowScales) {
    float x[BUFFER_ELEMS + LANES];
    for (i64 row = first; row < end; ++row) {
        i32v peaks = 0;
        for (i64 at = 0; at < a->row_elems; at += BUFFER_ELEMS) {
            const i64 count = MIN(a->row_elems - at, BUFFER_ELEMS);
            gather(&a->x, row * a->row_elems + at, count, x);
            for (i64 i = 0; i < count; i += LANES) peaks = track_amax(peaks, READ(f32v, x + i));
        }
        WRITE(a->row_scales + row, amax_of(peaks));
    }
}

// As one item.
KERNEL(share_scale, RowScales) {
    i32v peaks = 0;
    for (i64 row = 0; row < a->rows; ++row)
        peaks = track_amax(peaks, READ(float, a->row_scales + row));
    const float amax = amax_of(peaks);
    const float scale = amax < BLOCK_FLOOR ? 0.0f : amax / (LARGEST_LEVEL * LARGEST_E4M3_SCALE);
    for (i64 row = 0; row < a->rows; ++row)
        WRITE(a->row_scales + row, is_finite(amax) ? scale : NAN);
}
