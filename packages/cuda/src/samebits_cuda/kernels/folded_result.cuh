// What the kernels of a folded product share: their arguments, and the steps from S to a result.
#pragma once
#include "floats.cuh"

// A row's F and Dw.
struct alignas(8) RowFactors {
    float factor, step;
};

struct Arguments {
    const u8* tiles;
    const RowFactors* rows;
    const u8* bias;
    u8* out;
    const u8* codes;  // x's, as a plane or as tiles.
    const int* multipliers;
    const float* steps;
    const int* experts;    // Of each pair of a token and a choice or, once sorted, of each x tile.
    const int* pairs;      // Once sorted: the pair in each slot of the x tiles, or -1.
    int* partial_sums;     // [split][token][padded row]
    i64 m, n, k, k_tiles;  // `m` counts the rows of the result.
    i64 expert_count, pairs_per_token, split_k_tiles;
    i64 pitch;  // In tiles, from a K tile to the next. The weight may be some rows of a larger one.
    Source source;  // For a kernel that folds x.

    DEVICE u32 row_tiles() const { return ceil_div(n, TILE_ROWS); }
    DEVICE const u8* tile(u32 expert, u32 k_tile, u32 row_tile) const {
        return tiles + ((u64(expert) * k_tiles + k_tile) * u32(pitch) + row_tile) * TILE_BYTES;
    }
};

// What a result needs of its row.
struct RowTerms {
    RowFactors factors;
    float bias;
};

// A row past N repeats the last. An expert out of range reads nothing (grouped_matmul.range).
DEVICE RowTerms row_terms(const Arguments& a, u32 expert, i64 row) {
    RowTerms terms = {{0.0f, __uint_as_float(NAN_F32)}, 0.0f};
    if (GROUPED && expert >= a.expert_count) return terms;
    row = smaller(row, a.n - 1);
    terms.factors = a.rows[u64(expert) * a.row_tiles() * TILE_ROWS + row];
    if constexpr (!same<Bias, Absent>)
        terms.bias = flush(upcast<Bias>(load_bits<Bias>(a.bias, expert * a.n + row)));
    return terms;
}

// folded_matmul.output, before its rounding.
DEVICE float scaled(int sum, float dx, RowTerms row) {
    const float y = float(sum) * (dx * row.factors.step);
    return same<Bias, Absent> ? y : flush(y + row.bias);
}

// The bits of a result, which may be folded_sums.value.
DEVICE u32 result(int sum, float dx, RowTerms row) {
    return same<Out, int> ? row.factors.factor ? sum : 0 : downcast<Out>(scaled(sum, dx, row));
}
