// The K-quants' searches, over one thread's sub-block. Every product and sum here is a step of the
// spec, in the spec's order.

const uint TRIALS = TRIALS_BELOW + TRIALS_ABOVE + 1u;

float elements[SUB_BLOCK_ELEMS];
#define EACH_ELEMENT UNROLL for (uint i = 0u; i < SUB_BLOCK_ELEMS; ++i)

// quantize.search_floors.
float floored(float value, float floor) { return is_below(value, floor) ? 0.0 : value; }
float floored(float value) { return floored(value, SEARCH_PRODUCT_FLOOR); }

// The round() of quantize.search, as a float.
float rounded(float value, float lowest, float highest) {
    return (min(max(value, lowest), highest) + ROUNDER) - ROUNDER;
}

float rounded_level(float value) {
    return rounded(value, float(-int(OFFSET)), float(LARGEST_CODE - OFFSET));
}

// Of two values in order, the first of the largest magnitude, which is a NaN if there is one.
float peak_of(float first, float second) {
    return magnitude_bits(second) > magnitude_bits(first) ? second : first;
}

// What a search keeps of its best trial. Its codes are round(inverse * (x - origin)).
struct Fit {
    float scale, low, inverse, origin;
};

float level_of(uint i, Fit fit) { return rounded_level(fit.inverse * (elements[i] - fit.origin)); }

// quantize.peak_search, for a peak that is not zero.
Fit peak_search(float peak) {
    Fit fit = Fit(0.0, 0.0, 0.0, 0.0);
    float best = 0.0;
    [[dont_unroll]] for (uint turn = 0u; turn < TRIALS; ++turn) {
        int tenth = turn == 0u ? 0 : int(turn - TRIALS_BELOW) - int(turn <= TRIALS_BELOW);
        float inverse = divide(-(float(OFFSET) + TENTH * float(tenth)), peak), a = 0.0, b = 0.0;
        EACH_ELEMENT {
            float q = rounded_level(inverse * elements[i]), w = elements[i] * elements[i];
            a += w * elements[i] * q, b += w * q * q;
        }
        // Their bits order as they do, since neither is negative, and that holds for infinity too.
        if (turn == 0u || magnitude_bits(floored(a * a)) > magnitude_bits(floored(best * b))) {
            fit.inverse = inverse, fit.scale = divide(a, b);
            best = fit.scale * a;
        }
    }
    return fit;
}

// quantize.range_search. Its first turn only measures the fit that it starts from.
Fit range_search() {
    float squares = 0.0, low = 0.0, high = elements[0], sum_w = 0.0, sum_x = 0.0;
    EACH_ELEMENT {
        squares += elements[i] * elements[i];
        low = min(low, elements[i]), high = max(high, elements[i]);
    }
    float rms = square_root(divide(squares, float(SUB_BLOCK_ELEMS))), top = float(LARGEST_CODE);
#define WEIGHT (rms + abs(elements[i]))
    EACH_ELEMENT sum_w += WEIGHT, sum_x += WEIGHT * elements[i];

    Fit fit = Fit(0.0, low, 0.0, low);
    uint best = ~0u;
    [[dont_unroll]] for (uint turn = 0u; turn <= TRIALS && !is_below(high - fit.low, SEARCH_FLOOR);
                         ++turn) {
        float numerator = turn == 0u ? top : FIRST_TRIAL + TENTH * float(turn - 1u) + top;
        Fit trial = Fit(0.0, fit.low, divide(numerator, high - fit.low), fit.low);
        if (turn == 0u) {
            trial.scale = divide(1.0, trial.inverse);
        } else {
            float sum_q = 0.0, sum_qq = 0.0, sum_qx = 0.0;
            EACH_ELEMENT {
                float q = level_of(i, trial), wq = WEIGHT * q;
                sum_q += wq, sum_qq += wq * q, sum_qx += wq * elements[i];
            }
            float determinant = sum_w * sum_qq - sum_q * sum_q;
            if (determinant <= 0.0) continue;
            trial.scale = floored(
                divide(floored(floored(sum_w * sum_qx) - floored(sum_x * sum_q)), determinant));
            trial.low = floored(
                divide(floored(floored(sum_qq * sum_x) - floored(sum_q * sum_qx)), determinant));
            if (trial.low > 0.0) trial.low = 0.0, trial.scale = floored(divide(sum_qx, sum_qq));
        }
        float error = 0.0;
        EACH_ELEMENT {
            float e =
                floored(trial.scale * level_of(i, trial) + trial.low - elements[i], SEARCH_FLOOR);
            error += WEIGHT * (e * e);
        }
        if (magnitude_bits(error) < best) best = magnitude_bits(error), fit = trial;
    }
    return fit;
}
