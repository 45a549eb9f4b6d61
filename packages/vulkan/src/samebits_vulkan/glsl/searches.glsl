// The searches of the K-quants and I-quants, over one thread's sub-block. Every product and sum
// here is a step of the spec, in the spec's order.

const bool BY_TABLE = FAMILY == FAMILY_TABLE_SEARCH;
const uint TRIALS = BY_TABLE ? 2u * TABLE_STEPS + 2u : TRIALS_BELOW + TRIALS_ABOVE + 1u;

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

struct Entry {
    float code, level;
};

// The nearest() of quantize.table_search.
Entry nearest_entry(float value) {
    Entry entry = Entry(0.0, TABLE(0u));
    EACH(below, MOST_TABLE_SIZE - 1u) {
        float level = TABLE(below + 1u);
        bool reached = value >= (TABLE(below) + level) * 0.5;
        entry = Entry(reached ? float(below + 1u) : entry.code, reached ? level : entry.level);
    }
    return entry;
}

float reciprocal_or_zero(float value) {
    return magnitude_bits(value) == 0u ? 0.0 : divide(1.0, value);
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

float trial_inverse(uint turn, float peak) {
    if (BY_TABLE) {
        return turn == 0u ? divide(1.0, divide(-peak, TABLE(0u)))
                          : divide(float(int(turn - 1u - TABLE_STEPS)) + TABLE(0u), peak);
    }
    int tenth = turn == 0u ? 0 : int(turn - TRIALS_BELOW) - int(turn <= TRIALS_BELOW);
    return divide(-(float(OFFSET) + TENTH * float(tenth)), peak);
}

// A trial's A and B.
void weigh(float inverse, out float a, out float b) {
    a = 0.0, b = 0.0;
    EACH_ELEMENT {
        float x = elements[i], w = x * x;
        float q = BY_TABLE ? nearest_entry(inverse * x).level : rounded_level(inverse * x);
        a += BY_TABLE ? w * q * x : w * x * q, b += w * q * q;
    }
}

// quantize.peak_search and quantize.table_search, for a peak that is not zero.
Fit peak_search(float peak) {
    Fit fit = Fit(0.0, 0.0, 0.0, 0.0);
    float best = 0.0;
    [[dont_unroll]] for (uint turn = 0u; turn < TRIALS; ++turn) {
        float inverse = trial_inverse(turn, peak), a, b;
        weigh(inverse, a, b);
        // Their bits order as they do, since neither is negative, and that holds for infinity too.
        if (turn == 0u || magnitude_bits(floored(a * a)) > magnitude_bits(floored(best * b))) {
            fit.inverse = inverse, fit.scale = divide(a, b);
            best = fit.scale * a;
        }
    }
    return fit;
}

// quantize.code_search, for a peak that is not zero. Gives s. B starts above 0 and stays there.
float code_search(float peak, out float levels[SUB_BLOCK_ELEMS]) {
    float inverse = trial_inverse(0u, peak), a, b;
    weigh(inverse, a, b);
    EACH_ELEMENT levels[i] = rounded_level(inverse * elements[i]);
    [[dont_unroll]] for (uint turn = 0u; turn < SEARCH_ROUNDS; ++turn) {
        EACH_ELEMENT {
            float x = elements[i], w = x * x, old = levels[i];
            float rest_a = a - w * x * old, rest_b = b - w * old * old;
            float q = rounded_level(divide(x * rest_b, rest_a));
            float new_a = rest_a + w * x * q, new_b = rest_b + w * q * q;
            bool better = magnitude_bits(floored(floored(new_a * new_a) * b)) >
                          magnitude_bits(floored(floored(a * a) * new_b));
            if (rest_a > 0.0 && q != old && new_b > 0.0 && better)
                levels[i] = q, a = new_a, b = new_b;
        }
    }
    return divide(a, b);
}

// quantize.range_search. Its first turn only measures the fit that it starts from.
Fit range_search() {
    float squares = 0.0, low = 0.0, high = elements[0], sum_w = 0.0, sum_x = 0.0;
    EACH_ELEMENT {
        squares += elements[i] * elements[i];
        low = min(low, elements[i]), high = max(high, elements[i]);
    }
    float rms = square_root(divide(squares, float(SUB_BLOCK_ELEMS))), top = float(LARGEST_CODE);
#define WEIGHT (ABSOLUTE_ERROR ? abs(elements[i]) : rms + abs(elements[i]))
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
            error += WEIGHT * (ABSOLUTE_ERROR ? abs(e) : e * e);
        }
        if (magnitude_bits(error) < best) best = magnitude_bits(error), fit = trial;
    }
    return fit;
}
