// quantize.nested_offset, as one item. There are far fewer scales than elements.
#include "floats.h"

typedef struct {
    const float* scales;
    float *centered, *offset;
    i64 count, block_elems;
} Center;

KERNEL(center, Center) {
    // The sum of pairs, as a binary counter: pending[level] is that of the last 2^level scales,
    // while that bit of the count is set.
    float pending[64], total = 0;
    i64 kept = 0;
    for (i64 start = 0; start < a->count; start += a->block_elems) {
        const i64 stop = MIN(start + a->block_elems, a->count);
        bool has_nan = false;
        for (i64 i = start; i < stop; ++i) has_nan |= a->scales[i] != a->scales[i];
        kept += has_nan ? 0 : stop - start;
        for (i64 i = start; i < stop; ++i) {
            float sum = has_nan ? 0.0f : a->scales[i];
            int level = 0;
            while (i >> level & 1) sum = pending[level++] + sum;
            pending[level] = sum;
        }
    }
    for (int level = 0; a->count >> level; ++level)
        if (a->count >> level & 1) total = pending[level] + total;

    const float mean = total / (float)kept;
    const float offset = *a->offset = is_finite(mean) && mean >= BLOCK_FLOOR ? mean : 0.0f;
    for (i64 i = 0; i < a->count; ++i) a->centered[i] = a->scales[i] - offset;
}
