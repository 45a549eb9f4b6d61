// The searches of quantize.search, within sub-blocks.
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

// The nearest() of quantize.table_search, as a code or as its level.
INLINE f32v nearest(f32v scaled, bool as_level) {
    f32v found = as_level ? TABLE[0] : 0;
    UNROLL for (int code = 1; code < TABLE_SIZE; ++code) {
        const f32v own = as_level ? TABLE[code] : code;
        found = scaled >= (TABLE[code - 1] + TABLE[code]) / 2 ? own : found;
    }
    return found;
}

INLINE f32v trial_inverse(int trial, f32v peak) {
    if (FAMILY == TABLE_SEARCH)
        return !trial ? 1.0f / (-peak / TABLE[0]) : (trial - 1 - TABLE_STEPS + TABLE[0]) / peak;
    // The trial with no tenths comes first.
    const int tenths = !trial ? 0 : trial - TRIALS_BELOW - (trial <= TRIALS_BELOW);
    return -(ZERO_CODE + TENTH * (float)tenths) / peak;
}

// quantize.peak_search, and quantize.table_search with its own trials and levels.
INLINE Fit peak_search(const f32v* x) {
    const int others = FAMILY == TABLE_SEARCH ? 2 * TABLE_STEPS + 1 : TRIALS_BELOW + TRIALS_ABOVE;
    const f32v peak = peak_of(x);
    f32v weights[SUB_BLOCK_ELEMS], weighted[SUB_BLOCK_ELEMS], best = 0;
    EACH_ELEMENT weights[i] = x[i] * x[i], weighted[i] = weights[i] * x[i];
    Fit fit = {};
    ROLLED for (int trial = 0; trial <= others; ++trial) {
        const f32v inverse = trial_inverse(trial, peak);
        f32v sum_qx = 0, sum_qq = 0;
        EACH_ELEMENT {
            const f32v scaled = inverse * x[i];
            const f32v q = FAMILY == TABLE_SEARCH ? nearest(scaled, true) : level_of(scaled);
            // The two rules multiply in different orders.
            sum_qx += FAMILY == TABLE_SEARCH ? weights[i] * q * x[i] : weighted[i] * q;
            sum_qq += weights[i] * q * q;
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

// quantize.code_search. No inverse scale gives its levels, so it leaves them in q.
INLINE Fit code_search(const f32v* x, f32v* q) {
    const f32v peak = peak_of(x), inverse = trial_inverse(0, peak);
    f32v sum_qx = 0, sum_qq = 0;
    EACH_ELEMENT {
        const f32v w = x[i] * x[i];
        q[i] = peak == 0 ? 0.0f : level_of(inverse * x[i]);
        sum_qx += w * x[i] * q[i], sum_qq += w * q[i] * q[i];
    }
    // After a round that changes nothing, no other would.
    i32v changed = -1;
    ROLLED for (int round = 0; round < SEARCH_ROUNDS && __builtin_reduce_or(changed); ++round) {
        changed = 0;
        EACH_ELEMENT {
            const f32v w = x[i] * x[i];
            const f32v rest_qx = sum_qx - w * x[i] * q[i], rest_qq = sum_qq - w * q[i] * q[i];
            const f32v level = level_of(x[i] * rest_qq / rest_qx);
            const f32v new_qx = rest_qx + w * x[i] * level, new_qq = rest_qq + w * level * level;
#define MERIT(qx, qq) product_floored(product_floored(qx * qx) * qq)
            const i32v better = (rest_qx > 0) & (level != q[i]) & (new_qq > 0) &
                                (MERIT(new_qx, sum_qq) > MERIT(sum_qx, new_qq));
            q[i] = better ? level : q[i], changed |= better;
            sum_qx = better ? new_qx : sum_qx, sum_qq = better ? new_qq : sum_qq;
        }
    }
    return (Fit){.scale = sum_qq > 0 ? sum_qx / sum_qq : 0.0f,
                 .inverse = peak == 0 ? 0.0f : inverse};
}

INLINE f32v fit_error(const f32v* x, const f32v* weights, const f32v* q, f32v scale, f32v low) {
    f32v total = 0;
    EACH_ELEMENT {
        const f32v error = floored(scale * q[i] + low - x[i], SEARCH_FLOOR);
        total += weights[i] * (ABSOLUTE_ERROR ? magnitude(error) : error * error);
    }
    return total;
}

INLINE Fit range_search(const f32v* x) {
    f32v weights[SUB_BLOCK_ELEMS], q[SUB_BLOCK_ELEMS];
    f32v squares = 0, sum_w = 0, sum_x = 0, low = 0, high = x[0];
    EACH_ELEMENT squares += x[i] * x[i], low = smaller(x[i], low), high = larger(x[i], high);
    const f32v rms = ABSOLUTE_ERROR ? 0.0f : __builtin_elementwise_sqrt(squares / SUB_BLOCK_ELEMS);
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
