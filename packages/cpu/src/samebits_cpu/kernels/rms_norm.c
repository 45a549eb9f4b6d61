// spec/operations/rms_norm.yaml. An item is a row.
#include "floats.h"

typedef struct {
    Floats x, weight, out;
    i64 columns;
    double eps;
} Norm;

KERNEL(rms_norm, Norm) {
    const Floats x = a->x, weight = a->weight, out = a->out;
    const i64 columns = a->columns;
    for (i64 at = first * columns; at < end * columns; at += columns) {
        i32v peaks = 0;
        for (i64 k = 0; k < columns; k += LANES)
            peaks = track_amax(peaks, load(x, at + k, columns - k));
        const float amax = amax_of(peaks);
        const i32 exponent = (BITS(MAX(amax, RMS_NORM_AMAX_FLOOR), i32) >> 23) - 127;
        const float s = times_power(RMS_NORM_SCALED_AMAX, -exponent)[0];

        i64v squares = 0;
        for (i64 k = 0; k < columns; k += LANES) {
            const i64v t = CONVERT(rne_int(load(x, at + k, columns - k) * s), i64v);
            squares += t * t;
        }
        const float mean = (float)__builtin_reduce_add(squares) / (float)columns;
        const float d = mean + (float)a->eps * s * s;
        const float r = !is_finite(amax) ? NAN : d == 0 ? 0.0f : 1.0f / __builtin_sqrtf(d);

        for (i64 k = 0; k < columns; k += LANES) {
            const f32v unit = floored(load(x, at + k, columns - k) * s * r, RMS_NORM_FACTOR_FLOOR);
            const f32v gain = floored(load(weight, k, columns - k), RMS_NORM_FACTOR_FLOOR);
            store(out, at + k, columns - k, unit * gain);
        }
    }
}
