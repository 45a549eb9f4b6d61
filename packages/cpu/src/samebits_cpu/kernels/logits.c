// log_softmax, whose item is a row, and sample.
#include "floats.h"

INLINE f32v load_logits(Floats x, i64 at, i64 left) {
    const f32v logits = load(x, at, left);
    return left >= LANES ? logits : lane_index() < (i32)left ? logits : LOG_SOFTMAX_X_FILL;
}

// NaN if the row has one.
INLINE float largest_logit(Floats x, i64 at, i64 size) {
    i32v keys = SIGN, amax = 0;
    for (i64 v = 0; v < size; v += LANES) {
        const f32v logits = load_logits(x, at + v, size - v);
        keys = max_int(keys, ordered((i32v)logits));
        amax = track_amax(amax, logits);
    }
    return __builtin_reduce_max(amax) > EXPONENT ? NAN : largest_of(keys);
}

typedef struct {
    Floats x, out;
    i64 size;
} LogSoftmax;

KERNEL(log_softmax, LogSoftmax) {
    const Floats x = a->x, out = a->out;
    const i64 size = a->size;
    for (i64 at = first * size; at < end * size; at += size) {
        const float top = largest_logit(x, at, size);
        i64v sums = 0;
        for (i64 v = 0; v < size; v += LANES) {
            const f32v z = (load_logits(x, at + v, size - v) - top) * LOG2_E;
            sums += rne_long(exp2_of(larger(z, LOG_SOFTMAX_LEAST_POWER)) * LOG_SOFTMAX_UNIT);
        }
        const float total = (float)__builtin_reduce_add(sums) / LOG_SOFTMAX_UNIT;
        const float shift = is_finite(top) ? log_of(total) : NAN;
        for (i64 v = 0; v < size; v += LANES)
            store(out, at + v, size - v,
                  floored(load(x, at + v, size - v) - top - shift, 0x1p-126f));
    }
}

// Item i takes the rows i, i + step and so on, and has its own 2 * pitch words of scratch.
typedef struct {
    Floats logits;
    const u64* seeds;
    const u32* positions;
    i32 *out, *scratch;
    i64 rows, size, step, pitch;
    double factor;
    i64 top_k, share;
} Sample;

// A row's logits as ordered integers, and their weights. Both are padded with ones that never
// count.
typedef struct {
    i32* keys;
    u32* weights;
    i64 size;
} Ranking;

// The tokens that a filter keeps: those above a key, and the first so many at it.
typedef struct {
    i32 key;
    i64 ties, mass;
} Kept;

// The number of the tokens at or above a key, or their weight.
INLINE i64 amount_from(Ranking row, i64 key, bool weighed) {
    i64v mass = 0;
    i32v count = 0;
    for (i64 v = 0; v < row.size; v += LANES) {
        const i32v counted = READ(i32v, row.keys + v) >= (i32)key;
        mass += CONVERT(READ(u32v, row.weights + v) & (u32v)counted, i64v);
        count -= counted;
    }
    return weighed ? __builtin_reduce_add(mass) : __builtin_reduce_add(count);
}

// sample.filters, without sorting: bisects for the last key that the ranking needs to reach
// `needed`. Tokens that tie have one weight.
INLINE Kept keep(Ranking row, i64 needed, bool weighed) {
    i64 key = SIGN;
    ROLLED for (i64 step = 1ll << 31; step; step /= 2) {
        if (amount_from(row, key + step, weighed) >= needed) key += step;
    }
    i64 tied = 0;
    while (row.keys[tied] != key) ++tied;
    const i64 weight = row.weights[tied], above = amount_from(row, key + 1, true);
    const i64 ties =
        weighed ? ceil_div(needed - above, weight) : needed - amount_from(row, key + 1, false);
    return (Kept){key, ties, above + ties * weight};
}

// The u of sample.draw.
static u64 philox(u64 seed, u32 position) {
    u32 counter[4] = {position}, low_key = seed, high_key = seed >> 32;
    for (int round = 0; round < SAMPLE_PHILOX_ROUNDS; ++round) {
        const u64 left = (u64)counter[0] * SAMPLE_PHILOX_FACTOR_0;
        const u64 right = (u64)counter[2] * SAMPLE_PHILOX_FACTOR_1;
        counter[0] = right >> 32 ^ counter[1] ^ low_key, counter[1] = right;
        counter[2] = left >> 32 ^ counter[3] ^ high_key, counter[3] = left;
        low_key += SAMPLE_PHILOX_STEP_0, high_key += SAMPLE_PHILOX_STEP_1;
    }
    return (u64)counter[1] << 32 | counter[0];
}

static i32 draw(Sample a, i64 index, Ranking row) {
    const i64 at = index * a.size;
    const float top = largest_logit(a.logits, at, a.size), factor = a.factor;
    if (!is_finite(top)) return -1;
    for (i64 v = 0; factor == 0; v += LANES) {
        const i32v is_top = load_logits(a.logits, at + v, a.size - v) == top;
        if (__builtin_reduce_or(is_top))
            return v + __builtin_reduce_min(is_top ? lane_index() : LANES);
    }

    for (i64 v = 0; v < a.size; v += LANES) {
        const f32v logits = load_logits(a.logits, at + v, a.size - v) + 0.0f;  // -0 ties with +0.
        const f32v z = larger((logits - top) * factor, SAMPLE_LEAST_POWER);
        WRITE(row.keys + v, lane_index() < (i32)(a.size - v) ? ordered((i32v)logits) : SIGN);
        WRITE(row.weights + v, CONVERT(rne_long(exp2_of(z) * SAMPLE_UNIT), u32v));
    }
    Kept kept = a.top_k < a.size ? keep(row, a.top_k, false)
                                 : (Kept){SIGN, 0, amount_from(row, SIGN, true)};
    const i64 needed = (unsigned __int128)kept.mass * a.share >> SAMPLE_SHARE_BITS;
    if (needed < kept.mass) kept = keep(row, MAX(needed, 1), true);

    i64 rest = (unsigned __int128)philox(a.seeds[index], a.positions[index]) * kept.mass >> 64;
    for (i32 token = 0;; ++token) {
        const bool counts =
            row.keys[token] == kept.key ? kept.ties-- > 0 : row.keys[token] > kept.key;
        if ((rest -= counts ? row.weights[token] : 0) < 0) return token;
    }
}

KERNEL(sample, Sample) {
    i32* scratch = a->scratch + 2 * first * a->pitch;
    const Ranking row = {scratch, (u32*)scratch + a->pitch, a->size};
    for (i64 item = first; item < end; ++item)
        for (i64 index = item; index < a->rows; index += a->step)
            a->out[index] = draw(*a, index, row);
}
