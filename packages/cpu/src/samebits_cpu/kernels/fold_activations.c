// spec/operations/fold_activations.yaml. An item is a token.
#include "floats.h"

#define BLOCK FOLD_BLOCK_ELEMS
#define VECTORS (BLOCK / LANES)
#define MOST_BLOCKS (FOLD_MAX_K / BLOCK)

typedef struct {
    Floats x;
    i8* codes;
    i32* multipliers;
    float* steps;
    i64 columns, blocks;
} Fold;

// A block's amax, and its height h. A height means nothing unless the amax is finite.
INLINE float measure(Floats x, i64 at, i64 left, i32* height) {
    f32v sizes[VECTORS];
    i32v peaks = 0, sums = 0;
    for (int v = 0; v < VECTORS; ++v) {
        sizes[v] = magnitude(load(x, at + v * LANES, left - v * LANES));
        peaks = track_amax(peaks, sizes[v]);
    }
    const float amax = amax_of(peaks), factor = FOLD_LIMIT / MAX(amax, BLOCK_FLOOR);
    if (is_finite(amax)) EACH(v, VECTORS) sums += CONVERT(sizes[v] * factor, i32v);
    const i32 mean = __builtin_reduce_add(sums) / BLOCK + FOLD_HEIGHT_MARGIN;
    *height = MIN(MAX(mean, FOLD_LEAST_HEIGHT), FOLD_LIMIT);
    return amax;
}

static void fold_token(Fold a, i64 token) {
    const i64 at = token * a.columns;
    i32 *multipliers = a.multipliers + token * a.blocks, heights[MOST_BLOCKS], top_bits = 0;
    i8* codes = a.codes + token * a.blocks * BLOCK;
    float amax[MOST_BLOCKS];
    for (i64 b = 0; b < a.blocks; ++b) {
        amax[b] = measure(a.x, at + b * BLOCK, a.columns - b * BLOCK, &heights[b]);
        top_bits = MAX(top_bits, BITS(amax[b], i32));
    }

    const float top = BITS(top_bits, float);
    float step = is_finite(top) ? 0.0f : NAN;
    if (is_finite(top) && top >= FOLD_AMAX_FLOOR) {
        u32 weighted = 0;  // T
        i32 height = 0;  // H
        ROLLED for (i64 b = 0; b < a.blocks; ++b) {
            multipliers[b] = (i32)(amax[b] * (FOLD_TICKS / top)) + 1;
            weighted += multipliers[b] * heights[b], height += heights[b];
        }
        const i32 budget = MAX(FOLD_BUDGET - 2 * height, (FOLD_BUDGET - height) >> 1);
        ROLLED for (i64 b = 0; b < a.blocks; ++b) {
            multipliers[b] = ((u32)multipliers[b] * budget + weighted - 1) / weighted | 1;
        }
        step = top * ((float)weighted / (FOLD_TICKS * (float)(FOLD_LIMIT * budget)));
        if (!(step < FOLD_STEP_CEILING)) step = NAN;
    }
    a.steps[token] = step;

    for (i64 b = 0; b < a.blocks; ++b) {
        if (!(step > 0)) multipliers[b] = 1;
        const float factor = 1.0f / (step * (float)multipliers[b]);
        for (i64 k = b * BLOCK; k < (b + 1) * BLOCK; k += LANES) {
            const i32v code = step > 0 ? rne_int(load(a.x, at + k, a.columns - k) * factor) : 0;
            WRITE(codes + k, CONVERT(code, u8n));
        }
    }
}

KERNEL(fold_activations, Fold) {
    for (i64 token = first; token < end; ++token) fold_token(*a, token);
}
