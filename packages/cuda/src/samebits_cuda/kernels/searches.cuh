// The searches of ggml's K-quants and I-quants, for one thread's sub-block.
// Every product and sum here is a step of the spec, in the spec's order.
#pragma once
#include "floats.cuh"

using SubBlock = float[SUB_BLOCK_ELEMS];

#define EACH_ELEMENT _Pragma("unroll") for (int i = 0; i < SUB_BLOCK_ELEMS; ++i)

// quantize.search_floors.
DEVICE float floored(float product) { return floored(product, SEARCH_PRODUCT_FLOOR); }

// The round() of quantize.search, as a float.
DEVICE float rounded(float value, float lowest, float highest) {
    return (fminf(fmaxf(value, lowest), highest) + ROUNDER) - ROUNDER;
}

// The first of the largest magnitude, which is a NaN if there is one.
template <int COUNT> DEVICE float peak_of(const float* values) {
    float peak = values[0];
#pragma unroll
    for (int i = 1; i < COUNT; ++i) {
        if (magnitude_bits(values[i]) > magnitude_bits(peak)) peak = values[i];
    }
    return peak;
}

// What a search keeps of its best trial. Its codes are round(inverse * (x - origin)).
struct Fit {
    float scale, low, inverse, origin;
};

constexpr float LOWEST_LEVEL = -OFFSET, HIGHEST_LEVEL = LARGEST_CODE - OFFSET;

DEVICE float level_of(float x, float inverse, float origin) {
    return rounded(inverse * (x - origin), LOWEST_LEVEL, HIGHEST_LEVEL);
}

// quantize.peak_search, for a peak that is not zero.
DEVICE Fit peak_search(const SubBlock& x, float peak) {
    Fit fit = {};
    float best = 0.0f;
#pragma unroll 1
    for (int turn = 0; turn <= TRIALS_BELOW + TRIALS_ABOVE; ++turn) {
        const int tenth = turn == 0 ? 0 : turn - TRIALS_BELOW - (turn <= TRIALS_BELOW);
        const float inverse = -(float(OFFSET) + TENTH * float(tenth)) / peak;
        float a = 0.0f, b = 0.0f;
        EACH_ELEMENT {
            const float q = level_of(x[i], inverse, 0.0f), w = x[i] * x[i];
            a += w * x[i] * q, b += w * q * q;
        }
        if (turn == 0 || floored(a * a) > floored(best * b)) {
            fit.inverse = inverse, fit.scale = a / b;
            best = fit.scale * a;
        }
    }
    return fit;
}

// quantize.code_search, for a peak that is not zero. Gives s.
DEVICE float code_search(SubBlock& q, const SubBlock& x, float peak) {
    const float inverse = -float(OFFSET) / peak;
    float a = 0.0f, b = 0.0f;
    EACH_ELEMENT {
        const float w = x[i] * x[i];
        q[i] = level_of(x[i], inverse, 0.0f), a += w * x[i] * q[i], b += w * q[i] * q[i];
    }
    bool changed = true;
#pragma unroll 1
    for (int round = 0; round < SEARCH_ROUNDS && changed; ++round) {
        changed = false;
        EACH_ELEMENT {
            const float w = x[i] * x[i], rest_a = a - w * x[i] * q[i], rest_b = b - w * q[i] * q[i];
            if (!(rest_a > 0.0f)) continue;
            const float level = rounded(x[i] * rest_b / rest_a, LOWEST_LEVEL, HIGHEST_LEVEL);
            const float new_a = rest_a + w * x[i] * level, new_b = rest_b + w * level * level;
            if (level != q[i] && new_b > 0.0f &&
                floored(floored(new_a * new_a) * b) > floored(floored(a * a) * new_b))
                q[i] = level, a = new_a, b = new_b, changed = true;
        }
    }
    return b > 0.0f ? a / b : 0.0f;
}

// The nearest() of quantize.table_search. Levels are int8, so it changes only at multiples of a
// half.
struct Nearest {
    static constexpr int HALVES = 512;
    float levels[HALVES];
    u8 codes[HALVES];

    DEVICE static float level(int code) { return __uint_as_float(TABLE[code]); }
    DEVICE static int index(float value) {
        return __float2int_rd(fminf(fmaxf(value + value, -HALVES / 2), HALVES / 2 - 1)) +
               HALVES / 2;
    }
    // By the whole thread block.
    DEVICE void fill() {
        for (int at = threadIdx.x; at < HALVES; at += THREADS) {
            int code = 0;
#pragma unroll
            for (int i = 1; i < TABLE_SIZE; ++i) code += at - HALVES / 2 >= level(i - 1) + level(i);
            codes[at] = code, levels[at] = level(code);
        }
        __syncthreads();
    }
};

// quantize.table_search, for a peak that is not zero. Gives s.
DEVICE float table_search(const SubBlock& x, float peak, const Nearest& nearest) {
    float s = 0.0f, best = 0.0f;
#pragma unroll 1
    for (int step = -TABLE_STEPS - 1; step <= TABLE_STEPS; ++step) {
        const bool first = step < -TABLE_STEPS;
        const float lowest = Nearest::level(0),
                    inverse = first ? 1.0f / (-peak / lowest) : (float(step) + lowest) / peak;
        float a = 0.0f, b = 0.0f;
        EACH_ELEMENT {
            const float q = nearest.levels[Nearest::index(inverse * x[i])], wq = x[i] * x[i] * q;
            a += wq * x[i], b += wq * q;
        }
        if (first || floored(a * a) > floored(best * b)) s = a / b, best = s * a;
    }
    return s;
}

DEVICE float weight_of(float x, float rms) { return ABSOLUTE_ERROR ? fabsf(x) : rms + fabsf(x); }

DEVICE float error_of(const Fit& fit, const SubBlock& x, float rms) {
    float error = 0.0f;
    EACH_ELEMENT {
        const float q = level_of(x[i], fit.inverse, fit.origin);
        const float e = floored(fit.scale * q + fit.low - x[i], SEARCH_FLOOR);
        error += weight_of(x[i], rms) * (ABSOLUTE_ERROR ? fabsf(e) : e * e);
    }
    return error;
}

// quantize.range_search.
DEVICE Fit range_search(const SubBlock& x) {
    float squares = 0.0f, low = 0.0f, high = x[0], sum_w = 0.0f, sum_x = 0.0f;
    EACH_ELEMENT squares += x[i] * x[i], low = fminf(low, x[i]), high = fmaxf(high, x[i]);
    const float rms = sqrtf(squares / SUB_BLOCK_ELEMS);
    EACH_ELEMENT sum_w += weight_of(x[i], rms), sum_x += weight_of(x[i], rms) * x[i];
    if (high - low < SEARCH_FLOOR) return {0.0f, low, 0.0f, low};

    const float first_inverse = HIGHEST_LEVEL / (high - low);
    Fit fit = {1.0f / first_inverse, low, first_inverse, low};
    float best = error_of(fit, x, rms);
#pragma unroll 1
    for (int turn = 0; turn <= TRIALS_BELOW + TRIALS_ABOVE; ++turn) {
        if (fabsf(high - fit.low) < SEARCH_FLOOR) break;
        Fit trial;
        trial.inverse = (FIRST_TRIAL + TENTH * float(turn) + HIGHEST_LEVEL) / (high - fit.low);
        trial.origin = fit.low;
        float sum_q = 0.0f, sum_qq = 0.0f, sum_qx = 0.0f;
        EACH_ELEMENT {
            const float q = level_of(x[i], trial.inverse, trial.origin);
            const float wq = weight_of(x[i], rms) * q;
            sum_q += wq, sum_qq += wq * q, sum_qx += wq * x[i];
        }
        const float determinant = sum_w * sum_qq - sum_q * sum_q;
        if (!(determinant > 0.0f)) continue;
        trial.scale =
            floored(floored(floored(sum_w * sum_qx) - floored(sum_x * sum_q)) / determinant);
        trial.low =
            floored(floored(floored(sum_qq * sum_x) - floored(sum_q * sum_qx)) / determinant);
        if (trial.low > 0.0f) trial.low = 0.0f, trial.scale = floored(sum_qx / sum_qq);
        const float error = error_of(trial, x, rms);
        if (error < best) best = error, fit = trial;
    }
    return fit;
}
