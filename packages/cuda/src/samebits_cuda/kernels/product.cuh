// What the matmul kernels share: their arguments, a weight's factor, and the result.
#pragma once
#include "scales.cuh"
#include "tiles.cuh"

static_assert(MATMUL_FILL == 0, "what lies past K must add nothing");

struct Arguments {
    Buffers x, weight;
    const u8* bias;
    u8* out;
    i64 m, n, k;
};

constexpr bool WHOLE_ROW = X_BLOCK_ELEMS == 0;

// matmul.order: the column at which a slice starts.
DEVICE i64 slice_start(int slice, i64 k) {
    return smaller(slice * ceil_div(k, UNIT_ELEMS) / SLICES * UNIT_ELEMS, k);
}

// Of the block that holds this element of the weight. What lies past its edges has scale 0.
DEVICE float block_scale(const Arguments& a, u32 bits, i64 row, i64 column) {
    if constexpr (!NestedScale::present) return widen_scale<Scale>(bits);
    if (row >= a.n || column >= a.k) return 0.0f;
    return nested_scale(a.weight, bits, u64(row * a.k + column) / larger(BLOCK_ELEMS, 1));
}

// dw. The factor floor is far above the scale floor, so it alone decides what reads as zero, and no
// f16 but zero comes near it.
DEVICE float weight_factor(float dw, u32 sub_scale) {
    constexpr bool HALF = same<Scale::Value, F16>;
    if constexpr (HALF) dw = nan_unless_finite(dw);
    if constexpr (SubScale::present) dw *= widen<SubScale::Value>(sub_scale);
    if constexpr (PRODUCT_FACTOR != 1.0f) dw *= PRODUCT_FACTOR;
    return HALF ? dw : read_factor(dw);
}

DEVICE float read_bias(const Arguments& a, i64 row) {
    return flush(widen<Bias>(load_bits<Bias>(a.bias, row)));
}

// From the sum of the slices.
DEVICE void store_result(const Arguments& a, i64 token, i64 row, float total) {
    if constexpr (!same<Bias, Absent>) total = flush(total + read_bias(a, row));
    store_bits<Out>(a.out, token * a.n + row, narrow<Out>(total));
}

// matmul.whole_row_output, from the one integer sum. The brackets and roundings are the spec's.
DEVICE void store_result(const Arguments& a, i64 token, i64 row, int total) {
    const float x_absmax = read_factor(((const float*)a.x.scale)[token]);
    const float weight_absmax = read_factor(((const float*)a.weight.scale)[row * SCALE_STRIDE]);
    float y = weight_absmax * (x_absmax * (float(total) * PRODUCT_FACTOR));
    if constexpr (!same<Bias, Absent>)
        y = flush(round_to<Out>(y) + round_to<Out>(read_bias(a, row)));
    store_bits<Out>(a.out, token * a.n + row, narrow<Out>(y));
}
