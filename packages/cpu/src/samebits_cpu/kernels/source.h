// The x of quantize, which is a matrix with any strides.
#pragma once
#include "floats.h"

typedef struct {
    Floats values;
    i64 columns, row_stride, column_stride;
} Source;

// `count` elements from `start` on, in the order of the rows. Zeros fill the last vector.
OUTLINE void gather(const Source* source, i64 start, i64 count, float* into) {
    const Source x = *source;
    i64 row = start < x.columns ? 0 : start / x.columns, column = start - row * x.columns;
    for (i64 done = 0; done < count; ++row, column = 0) {
        const i64 length = MIN(x.columns - column, count - done);
        const i64 at = row * x.row_stride + column * x.column_stride;
        if (x.column_stride == 1)
            for (i64 i = 0; i < length; i += LANES)
                WRITE(into + done + i, load(x.values, at + i, length - i));
        else ROLLED
            for (i64 i = 0; i < length; ++i) {
                into[done + i] = load_one(x.values, at + i * x.column_stride);
            }
        done += length;
    }
    if (count % LANES) WRITE(into + count, (f32v)X_FILL);
}
