// Encoding where a block is a whole row or the whole tensor, and x is read twice.
#pragma once
#include "encoders.cuh"

struct Position {
    i64 row, first;
};

DEVICE Position position_in(i64 row_tile, i64 column_tile) {
    return {row_tile * ROWS + threadIdx.x / ROW_THREADS,
            column_tile * TILE_ELEMS + threadIdx.x % ROW_THREADS * RUN};
}

DEVICE float largest_at(const Matrix& m, Position at) {
    float x[RUN];
    load_run(x, m, at.row, at.first, m.lines);
    return largest_magnitude(x);
}

// The G of quantize.scaled_minifloat.
DEVICE float tensor_scale(float amax) { return amax / (LARGEST_LEVEL * LARGEST_E4M3_SCALE); }

// quantize.scaled_minifloat, where a run is a block. Gives its scale's byte.
DEVICE u32 encode_scaled_minifloat(int (&codes)[RUN], const float (&x)[RUN], float amax) {
    constexpr int DROPPED = 23 - 3, BIAS_DIFFERENCE = 127 - 7;
    const float outer = tensor_scale(amax), wanted = largest_magnitude(x) / LARGEST_LEVEL / outer;
    const u32 bits = __float_as_uint(fminf(fmaxf(wanted, LEAST_E4M3_SCALE), LARGEST_E4M3_SCALE));
    // Adding just under half, plus the last kept bit, rounds to nearest even.
    const u32 kept = (bits + (1 << DROPPED - 1) - 1 + (bits >> DROPPED & 1)) >> DROPPED;
    const float multiplier = 1.0f / outer / __uint_as_float(kept << DROPPED);
#pragma unroll
    for (int i = 0; i < RUN; ++i) codes[i] = minifloat_code(x[i] * multiplier);
    return kept - (BIAS_DIFFERENCE << 3);
}

DEVICE void encode_at(const Buffers& planes, const Matrix& m, Position at, float amax) {
    float x[RUN];
    const int valid = load_run(x, m, at.row, at.first, m.lines);
    int codes[RUN] = {};
    const bool usable = is_finite(amax) && amax >= BLOCK_FLOOR;
    const i64 index = at.row * m.line_elems + at.first;
    if constexpr (E4M3_SCALES) {
        const u32 scale = usable ? encode_scaled_minifloat(codes, x, amax) : 0;
        if (valid) planes.scale[u64(index) / RUN] = scale;
    } else if (usable) {
        encode_symmetric(codes, x, amax);
    }
    store_codes(planes.code, index, codes, valid);
}

template <class F> DEVICE void store_scale(u8* plane, i64 index, float amax) {
    const float scale =
        E4M3_SCALES && amax >= BLOCK_FLOOR ? tensor_scale(amax) : symmetric_scale(amax);
    store_field<F>(
        plane, index,
        is_finite(amax) ? downcast<typename F::Value>(scale) : NAN_BITS<typename F::Value>);
}
