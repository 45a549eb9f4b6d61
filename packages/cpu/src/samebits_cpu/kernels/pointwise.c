// add, silu_mul and rotary. An item is a row, or for rotary a token.
#include "floats.h"

typedef struct {
    Floats left, right, out;
    i64 columns, left_stride, right_stride;
} Pointwise;

INLINE f32v gated(f32v gate, f32v up) {
    const float most = SILU_MUL_LARGEST_POWER;
    const f32v z = -gate * LOG2_E;
    const f32v silu = z >= most ? 0.0f : gate / (1.0f + exp2_of(clamp(z, -most, most)));
    return floored(silu, SILU_MUL_FACTOR_FLOOR) * floored(up, SILU_MUL_FACTOR_FLOOR);
}

INLINE void combine(Pointwise a, i64 first, i64 end, bool is_gated) {
    for (i64 row = first; row < end; ++row)
        for (i64 k = 0; k < a.columns; k += LANES) {
            const f32v left = load(a.left, row * a.left_stride + k, a.columns - k);
            const f32v right = load(a.right, row * a.right_stride + k, a.columns - k);
            const f32v y = is_gated ? gated(left, right) : left + right;
            store(a.out, row * a.columns + k, a.columns - k, y);
        }
}

KERNEL(add, Pointwise) { combine(*a, first, end, false); }
KERNEL(silu_mul, Pointwise) { combine(*a, first, end, true); }

typedef struct {
    Floats x, out, table;
    const i32* positions;
    i64 heads, size, stride, table_rows, pairs, interleaved;
} Rotary;

typedef VECTOR(float, 2 * LANES) Pairs;

INLINE Pairs load_pairs(Floats x, i64 at, i64 pairs_left) {
    Pairs both;
    both.lo = load(x, at, 2 * pairs_left);
    both.hi = load(x, at + LANES, 2 * pairs_left - LANES);
    return both;
}

// rotary.value, for up to LANES pairs from `pair` on, in each head of a token.
INLINE void turn(Rotary a, i64 token, i64 pair) {
    const i64 left = a.pairs - pair;
    const Pairs angles = load_pairs(a.table, 2 * (a.positions[token] * a.pairs + pair), left);
    const f32v c = floored(angles.even, ROTARY_FACTOR_FLOOR);
    const f32v s = floored(angles.odd, ROTARY_FACTOR_FLOOR);
    for (i64 head = 0; head < a.heads; ++head) {
        // The two vectors are the halves of the pairs, or else all of them in turn.
        const i64 start = a.interleaved ? 2 * pair : pair, apart = a.interleaved ? LANES : a.pairs;
        const i64 counts[2] = {a.interleaved ? 2 * left : left,
                               a.interleaved ? 2 * left - LANES : left};
        const i64 from = token * a.stride + head * a.size + start;
        const i64 to = (token * a.heads + head) * a.size + start;
        Pairs x, y;
        x.lo = floored(load(a.x, from, counts[0]), ROTARY_FACTOR_FLOOR);
        x.hi = floored(load(a.x, from + apart, counts[1]), ROTARY_FACTOR_FLOOR);
        if (a.interleaved)
            y.even = x.even * c - x.odd * s, y.odd = x.odd * c + x.even * s;
        else
            y.lo = x.lo * c - x.hi * s, y.hi = x.hi * c + x.lo * s;
        store(a.out, to, counts[0], y.lo);
        store(a.out, to + apart, counts[1], y.hi);
    }
}

KERNEL(rotary, Rotary) {
    for (i64 token = first; token < end; ++token) {
        const bool inside = a->positions[token] >= 0 && a->positions[token] < a->table_rows;
        for (i64 pair = 0; inside && pair < a->pairs; pair += LANES) turn(*a, token, pair);
        for (i64 head = 0; head < a->heads; ++head)
            for (i64 k = inside ? 2 * a->pairs : 0; k < a->size; k += LANES) {
                const f32v x = load(a->x, token * a->stride + head * a->size + k, a->size - k);
                store(a->out, (token * a->heads + head) * a->size + k, a->size - k,
                      inside ? x : NAN);
            }
    }
}
