// spec/operations/linear.yaml. An item is LINEAR_ROWS rows of the weight, for one token.
#include "floats.h"

#define VECTORS (LINEAR_LANES / LANES)

typedef struct {
    Floats x, weight, out;
    i64 rows, columns;
} Linear;

// The spec's order: each step adds the upper half of the sums to the lower one.
INLINE float add_halves(f32v sums[VECTORS]) {
    UNROLL for (int half = VECTORS / 2; half; half /= 2)
        EACH(v, half) sums[v] += sums[v + half];
    f32v total = sums[0];
    UNROLL for (int half = LANES / 2; half; half /= 2) {
        f32v upper;
        EACH(lane, LANES) upper[lane] = total[lane | half];
        total += upper;
    }
    return total[0];
}

KERNEL(linear, Linear) {
    const Floats x = a->x, weight = a->weight;
    const i64 columns = a->columns, groups = ceil_div(a->rows, LINEAR_ROWS);
    for (i64 item = first; item < end; ++item) {
        const i64 token = item / groups, row = item % groups * LINEAR_ROWS;
        f32v sums[LINEAR_ROWS][VECTORS] = {};
        for (i64 k = 0; k < columns; k += LANES) {
            const f32v xs = floored(load(x, token * columns + k, columns - k), LINEAR_FACTOR_FLOOR);
            EACH(i, LINEAR_ROWS) {
                const f32v w = load(weight, MIN(row + i, a->rows - 1) * columns + k, columns - k);
                sums[i][k / LANES % VECTORS] += xs * floored(w, LINEAR_FACTOR_FLOOR);
            }
        }
        for (i64 i = 0; i < MIN(LINEAR_ROWS, a->rows - row); ++i)
            store_one(a->out, token * a->rows + row + i, add_halves(sums[i]));
    }
}
