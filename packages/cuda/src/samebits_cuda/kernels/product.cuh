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
    // Only if UNADDED: the k columns are `slices` slices from `first_slice` on, of a K of `units`.
    i64 first_slice, slices, units;
};

constexpr bool WHOLE_ROW = X_BLOCK_ELEMS == 0;

template <bool INTEGER> struct SumOf {
    using Type = float;
};
template <> struct SumOf<true> {
    using Type = int;
};
using Total = SumOf<WHOLE_ROW>::Type;

// Of one tile's values of field F in a K tile.
template <class F>
constexpr int TILE_BYTES =
    F::present && !WHOLE_ROW ? TILE_ROWS * K_TILE_VALUES<F> * sizeof(typename F::Value) : 0;

// matmul.order: the column at which a slice starts.
DEVICE u32 slice_start(const Arguments& a, u32 slice) {
    const u32 k = a.k, first = UNADDED ? a.first_slice : 0,
              units = UNADDED ? u32(a.units) : ceil_div(k, UNIT_ELEMS);
    return smaller(((first + slice) * units / SLICES - first * units / SLICES) * UNIT_ELEMS, k);
}

// Of the results, the row that has a token's sum: of all slices or, if UNADDED, of one.
DEVICE i64 result_row(const Arguments& a, i64 token, int slice) {
    return UNADDED ? token * a.slices + slice : token;
}

// Of the block that holds this element of the weight. What lies past its edges has scale 0.
DEVICE float block_scale(const Arguments& a, u32 bits, i64 row, i64 column) {
    if constexpr (!NestedScale::present) return upcast_scale<Scale>(bits);
    // Behind a branch, each tile's loads would wait for those of the tile before it.
    const bool inside = row < a.n && column < a.k;
    const u64 element = inside ? row * a.k + column : 0;
    const float scale = nested_scale(a.weight, bits, element / larger(BLOCK_ELEMS, 1));
    return inside ? scale : 0.0f;
}

// dw. The factor floor is far above the scale floor, so it alone decides what reads as zero, and no
// f16 but zero comes near it.
DEVICE float weight_factor(float dw, u32 sub_scale) {
    constexpr bool HALF = same<Scale::Value, F16>;
    if constexpr (HALF) dw = nan_unless_finite(dw);
    if constexpr (SubScale::present) dw *= upcast<SubScale::Value>(sub_scale);
    if constexpr (PRODUCT_FACTOR != 1.0f) dw *= PRODUCT_FACTOR;
    return HALF ? dw : read_factor(dw);
}

// mw. An infinite minimum reads as NaN. The scale floor is below every f16.
DEVICE float weight_minimum(u32 minimum, u32 sub_minimum) {
    static_assert(!Minimum::present || same<Minimum::Value, F16>);
    const float stored = nan_unless_finite(upcast<F16>(minimum)),
                mw = ADDS_MINIMUM ? -stored : stored;
    return SubMinimum::present ? mw * upcast<u8>(sub_minimum) : mw;
}

// What a result needs of its row and of its token, besides the sum.
struct RowTerms {
    float bias, absmax;
};

DEVICE RowTerms row_terms(const Arguments& a, i64 row) {
    RowTerms terms = {};
    if constexpr (!same<Bias, Absent>)
        terms.bias = flush(upcast<Bias>(load_bits<Bias>(a.bias, row)));
    if constexpr (WHOLE_ROW) {
        terms.bias = round_to<Out>(terms.bias);
        terms.absmax = read_factor(((const float*)a.weight.scale)[row * SCALE_STRIDE]);
    }
    return terms;
}

DEVICE float token_term(const Arguments& a, i64 token) {
    return WHOLE_ROW ? read_factor(((const float*)a.x.scale)[token]) : 0.0f;
}

// From the sum of the slices.
DEVICE float result_of(float total, float, RowTerms row) {
    return same<Bias, Absent> ? total : flush(total + row.bias);
}

// matmul.whole_row_output, from the one integer sum. The brackets and roundings are the spec's.
DEVICE float result_of(int total, float x_absmax, RowTerms row) {
    const float y = row.absmax * (x_absmax * (float(total) * PRODUCT_FACTOR));
    return same<Bias, Absent> ? y : flush(round_to<Out>(y) + row.bias);
}

DEVICE void store_result(const Arguments& a, i64 token, i64 row, Total total, int slice = 0) {
    const float y = result_of(total, token_term(a, token), row_terms(a, row));
    store_bits<Out>(a.out, result_row(a, token, slice) * a.n + row, downcast<Out>(y));
}
