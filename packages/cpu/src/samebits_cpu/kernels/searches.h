// quantize.peak_search and quantize.range_search, within sub-blocks.
//
// Each lane has a sub-block of its own, and x[i] is element i of them all. So every sum is in the
// spec's order, and still takes whole vectors.
#pragma once
#include "floats.h"

#define EACH_ELEMENT UNROLL_BY(4) for (int i = 0; i < SUB_BLOCK_ELEMS; ++i)
#define LOWEST_LEVEL (-ZERO_CODE)
#define HIGHEST_LEVEL (LARGEST_CODE - ZERO_CODE)

// The best trial had the levels level_of(inverse * (x - origin)), and fitted them as scale and low.
typedef struct {
    f32v scale, low, inverse, origin;
} Fit;

INLINE f32v level_of(f32v scaled) { return rne(clamp(scaled, LOWEST_LEVEL, HIGHEST_LEVEL)); }

// The F() of quantize.search_floors.
INLINE f32v product_floored(f32v x) { return floored(x, SEARCH_PRODUCT_FLOOR); }

// The first element of the largest magnitude.
INLINE f32v peak_of(const f32v* x) {
    f32v peak = x[0];
    EACH_ELEMENT peak = magnitude(x[i]) > magnitude(peak) ? x[i] : peak;
    return peak;
}

INLINE Fit peak_search(const f32v* x) {
    const f32v peak = peak_of(x);
    f32v weights[SUB_BLOCK_ELEMS], weighted[SUB_BLOCK_ELEMS], best = 0;
    EACH_ELEMENT weights[i] = x[i] * x[i], weighted[i] = weights[i] * x[i];
    Fit fit = {};
    // The trial with no tenths comes first.
    ROLLED for (int trial = 0; trial <= TRIALS_BELOW + TRIALS_ABOVE; ++trial) {
        const int tenths = !trial ? 0 : trial - TRIALS_BELOW - (trial <= TRIALS_BELOW);
        const f32v inverse = -(ZERO_CODE + TENTH * (float)tenths) / peak;
        f32v sum_qx = 0, sum_qq = 0;
        EACH_ELEMENT {
            const f32v q = level_of(inverse * x[i]);
            sum_qx += weighted[i] * q, sum_qq += weights[i] * q * q;
        }
        const i32v better =
            !trial ? -1 : product_floored(sum_qx * sum_qx) > product_floored(best * sum_qq);
        fit.inverse = better ? inverse : fit.inverse;
        fit.scale = better ? sum_qx / sum_qq : fit.scale;
        best = better ? fit.scale * sum_qx : best;
    }
    fit.scale = peak == 0 ? 0.0f : fit.scale;
    fit.inverse = peak == 0 ? 0.0f : fit.inverse;
    return fit;
}

INLINE f32v fit_error(const f32v* x, const f32v* weights, const f32v* q, f32v scale, f32v low) {
    f32v total = 0;
    EACH_ELEMENT {
        const f32v error = floored(scale * q[i] + low - x[i], SEARCH_FLOOR);
        total += weights[i] * (error * error);
    }
    return total;
}

INLINE Fit range_search(const f32v* x) {
    f32v weights[SUB_BLOCK_ELEMS], q[SUB_BLOCK_ELEMS];
    f32v squares = 0, sum_w = 0, sum_x = 0, low = 0, high = x[0];
    EACH_ELEMENT squares += x[i] * x[i], low = smaller(x[i], low), high = larger(x[i], high);
    const f32v rms = __builtin_elementwise_sqrt(squares / SUB_BLOCK_ELEMS);
    EACH_ELEMENT weights[i] = rms + magnitude(x[i]), sum_w += weights[i], sum_x += weights[i] * x[i];

    const i32v has_range = magnitude(high - low) >= SEARCH_FLOOR;
    Fit fit = {
        .low = low, .inverse = has_range ? LARGEST_CODE / (high - low) : 0.0f, .origin = low};
    fit.scale = has_range ? 1.0f / fit.inverse : 0.0f;
    EACH_ELEMENT q[i] = level_of(fit.inverse * (x[i] - low));
    f32v best = fit_error(x, weights, q, fit.scale, low);

    ROLLED for (int trial = 0; trial <= TRIALS_BELOW + TRIALS_ABOVE; ++trial) {
        const f32v origin = fit.low;
        const f32v inverse = (FIRST_TRIAL + TENTH * (float)trial + LARGEST_CODE) / (high - origin);
        f32v sum_q = 0, sum_qq = 0, sum_qx = 0;
        EACH_ELEMENT {
            q[i] = level_of(inverse * (x[i] - origin));
            const f32v wq = weights[i] * q[i];
            sum_q += wq, sum_qq += wq * q[i], sum_qx += wq * x[i];
        }
        const f32v determinant = sum_w * sum_qq - sum_q * sum_q;
#define SOLVE(a, b) \
    product_floored(product_floored(product_floored(a) - product_floored(b)) / determinant)
        low = SOLVE(sum_qq * sum_x, sum_q * sum_qx);
        const f32v scale =
            low > 0 ? product_floored(sum_qx / sum_qq) : SOLVE(sum_w * sum_qx, sum_x * sum_q);
        low = low > 0 ? 0.0f : low;
        const f32v error = fit_error(x, weights, q, scale, low);
        const i32v better =
            (magnitude(high - origin) >= SEARCH_FLOOR) & (determinant > 0) & (error < best);
        best = better ? error : best;
        fit.scale = better ? scale : fit.scale, fit.low = better ? low : fit.low;
        fit.inverse = better ? inverse : fit.inverse, fit.origin = better ? origin : fit.origin;
    }
    return fit;
}
