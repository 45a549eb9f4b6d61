#version 450
// sample. Nothing is sorted. Each filter keeps the first tokens in rank, so it is told by a cut:
// the key of the last token kept, and how many with that key are. A radix select finds it.
#include "types.glsl"

CONSTANT(0) uint DTYPE = FLOAT32;
CONSTANT(1) uint GROUP_THREADS = THREADS;

#define EACH_INPUT(DO) DO(0, LOGITS) DO(1, SEEDS) DO(2, POSITIONS)
#define EACH_OUTPUT(DO) DO(3, OUT)
#define ARGUMENTS uint size, factor_bits, top_k, share
#include "logits.glsl"
#include "scan.glsl"

// A thread has one bin, so a digit has no more values than there are threads.
const uint DIGIT_BITS = GROUP_THREADS == 16u ? 4u : 8u;
const uint KEY_BITS = DTYPE == BFLOAT16 ? 16u : DTYPE == FLOAT16 ? 24u : 32u;
const float FIRST_WHOLE = 8388608.0;

struct Cut {
    uint key, ties;
};

shared uint low_bins[GROUP_THREADS], high_bins[GROUP_THREADS], found_digit, found_token;
shared uvec2 found_rest;
float top;

// sample.weights. From 2^23 on, an f32 is an integer already.
uint weight_of(float logit) {
    float z =
        max((flush(logit) - top) * uintBitsToFloat(factor_bits), float(int(SAMPLE_LEAST_POWER)));
    float weight = exact_exp2(z) * SAMPLE_UNIT;
    return uint(weight < FIRST_WHOLE ? (weight + FIRST_WHOLE) - FIRST_WHOLE : weight);
}

// The fewest tokens of this measure that reach `rest`. They are no more than a row has.
uint tokens_to_reach(uvec2 rest, uint measure) {
    uint too_few = 0u;
    for (uint bit = 1u << findMSB(size); bit > 0u; bit /= 2u)
        if (is_less(times(too_few + bit, measure), rest)) too_few += bit;
    return too_few + 1u;
}

void count(float logit, uint key, uint shift, bool by_weight) {
    uint digit = (key_of(logit) ^ key) >> shift;
    if (digit >= 1u << DIGIT_BITS) return;
    uint measure = by_weight ? weight_of(logit) : 1u;
    if (measure > 0u && atomicAdd(low_bins[digit], measure) > ~measure)
        atomicAdd(high_bins[digit], 1u);
}

// Keeps the fewest tokens whose number, or weight, is at least `rest`, which is not 0.
Cut select_cut(uvec2 rest, bool by_weight) {
    uint own = gl_LocalInvocationIndex, key = 0u;
    [[dont_unroll]] for (uint known = 0u; known < KEY_BITS; known += DIGIT_BITS) {
        uint shift = 32u - DIGIT_BITS - known;
        low_bins[own] = high_bins[own] = 0u;
        barrier();
        EACH_VECTOR(EACH(i, 4u) count(x[i], key, shift, by_weight));
        barrier();
        uint digit = GROUP_THREADS - 1u - own;
        uvec2 bin = uvec2(low_bins[digit], high_bins[digit]), total, above = sum_before(bin, total);
        if (is_less(above, rest) && !is_less(plus(above, bin), rest))
            found_digit = digit, found_rest = minus(rest, above);
        barrier();
        key |= found_digit << shift, rest = found_rest;
    }
    return Cut(key, by_weight ? tokens_to_reach(rest, weight_of(logit_of(key))) : rest.x);
}

// The tokens that a thread has where their order matters: neighbours, after the last thread's.
struct Stretch {
    uint first, end;
    // The ties that are kept from its first token on.
    uint ties;
    // Of the kept tokens: those before it, its own, and all.
    uvec2 before, weight, total;
};

Stretch weigh(Cut cut) {
    uint each = CEIL_DIV(size, 4u * GROUP_THREADS) * 4u, ties = 0u;
    Stretch own;
    own.first = gl_LocalInvocationIndex * each, own.end = min(own.first + each, size);
    own.weight = uvec2(0u);
    for (uint column = own.first; column < own.end; column += 4u) {
        vec4 x = load_logits(column);
        EACH(i, 4u) {
            if (key_of(x[i]) > cut.key) own.weight = plus(own.weight, widen(weight_of(x[i])));
            ties += uint(key_of(x[i]) == cut.key);
        }
    }
    own.ties = cut.ties - min(sum_before(widen(ties), own.total).x, cut.ties);
    own.weight = plus(own.weight, times(min(ties, own.ties), weight_of(logit_of(cut.key))));
    own.before = sum_before(own.weight, own.total);
    return own;
}

// The first kept token of the stretch at which the running sum exceeds r.
uint find_token(Stretch own, uint key, uvec2 r) {
    for (uint column = own.first; column < own.end; column += 4u) {
        vec4 x = load_logits(column);
        uint passed = 0u;
        EACH(i, 4u) {
            bool is_kept_tie = key_of(x[i]) == key && own.ties > 0u;
            own.ties -= uint(is_kept_tie);
            if (key_of(x[i]) > key || is_kept_tie)
                own.before = plus(own.before, widen(weight_of(x[i])));
            passed += uint(!is_less(r, own.before));
        }
        if (passed < 4u) return column + passed;
    }
    return ~0u;
}

// The u of sample.draw.
uvec2 philox(uint row) {
    uvec2 key = uvec2(load_word(SEEDS, 2u * row), load_word(SEEDS, 2u * row + 1u));
    uvec4 c = uvec4(load_word(POSITIONS, row), 0u, 0u, 0u);
    for (uint i = 0u; i < SAMPLE_PHILOX_ROUNDS; ++i) {
        uvec2 first = times(c.x, SAMPLE_PHILOX_FACTOR_0),
              second = times(c.z, SAMPLE_PHILOX_FACTOR_1);
        c = uvec4(second.y ^ c.y ^ key.x, second.x, first.y ^ c.w ^ key.y, first.x);
        key += uvec2(SAMPLE_PHILOX_STEP_0, SAMPLE_PHILOX_STEP_1);
    }
    return c.xy;
}

void note_largest(vec4 x, uint column) {
    if (flush(largest_of(x)) != top) return;
    EACH(i, 4u) {
        if (flush(x[i]) == top) atomicMin(found_token, column + i);
    }
}

void main() {
    uint row = gl_WorkGroupID.x;
    if (gl_LocalInvocationIndex == 0u) found_token = ~0u;
    top = largest_logit();
    // A greedy draw is the first of the largest logits.
    if (top_k == 1u || !is_finite(top)) {
        if (is_finite(top)) EACH_VECTOR(note_largest(x, column));
        barrier();
        if (gl_LocalInvocationIndex == 0u) store_item(OUT, 4u, row, found_token);
        return;
    }
    // Without top_k, the cut is at -inf, which weighs nothing.
    Cut cut = Cut(SIGN - EXPONENT, 1u);
    if (top_k < size) cut = select_cut(widen(top_k), false);
    Stretch own = weigh(cut);
    // A whole share drops only tokens that weigh nothing.
    if (share < 1u << SAMPLE_SHARE_BITS) {
        uvec2 needed = high_product(own.total, uvec2(0u, share << 32u - SAMPLE_SHARE_BITS));
        cut = select_cut(needed == uvec2(0u) ? widen(1u) : needed, true);
        own = weigh(cut);
    }
    uvec2 r = high_product(philox(row), own.total);
    if (!is_less(r, own.before) && is_less(r, plus(own.before, own.weight)))
        store_item(OUT, 4u, row, find_token(own, cut.key, r));
}
