// Quantizes x for a matmul that sums by blocks, inside a kernel that is compiled for the weight.
#pragma once
#include "floats.cuh"
#include "memory.cuh"

constexpr int X_BLOCK_THREADS = X_BLOCK_ELEMS / X_RUN;

// X_RUN codes, and the stored factors of their block.
struct QuantizedRun {
    Chunk<X_RUN> codes;
    float scale, sum;
};

template <class T> using FloatRun = Chunk<X_RUN * sizeof(T)>;

// From column `first` of row `token`, of a dense matrix. What lies past its edges is 0.
template <class T> DEVICE FloatRun<T> load_floats(const u8* x, i64 m, i64 k, i64 token, i64 first) {
    const int valid = token < m ? valid_items(first, k, X_RUN) : 0;
    return load_chunk<sizeof(FloatRun<T>)>(x + (token * k + first) * sizeof(T), valid * sizeof(T));
}

// Neighbouring lanes bring the runs of a block. Every lane of the warp must call this.
template <class T> DEVICE QuantizedRun quantize_run(const FloatRun<T>& floats) {
    static_assert(X_BLOCK_ELEMS == 0 ||
                  activation::MULTIPLIER == activation::Multiplier::limit_over_amax);
    static_assert(X_BLOCK_ELEMS == 0 || (!activation::STORES_AMAX && !activation::TIES_AWAY));
    float x[X_RUN];
    float amax = 0.0f;
#pragma unroll
    for (int i = 0; i < X_RUN; ++i) {
        x[i] = upcast<T>(floats.template get<8 * sizeof(T)>(i));
        amax = larger_or_nan(amax, fabsf(x[i]));
    }
#pragma unroll
    for (int step = 1; step < X_BLOCK_THREADS; step *= 2)
        amax = larger_or_nan(amax, __shfl_xor_sync(ALL_LANES, amax, step));

    const bool ordinary = is_finite(amax) && amax >= BLOCK_FLOOR;
    const float multiplier = activation::LIMIT / amax;
    QuantizedRun run;
    int sum = 0;
#pragma unroll
    for (int word = 0; word < X_RUN / 4; ++word) {
        u32 rounded[4];
#pragma unroll
        for (int i = 0; i < 4; ++i)
            rounded[i] = __float_as_uint(x[4 * word + i] * multiplier + ROUNDER);
        run.codes.word[word] = ordinary ? low_bytes(rounded) : 0;
        sum = dot4(run.codes.word[word], 0x01010101, sum);
    }
#pragma unroll
    for (int step = 1; step < X_BLOCK_THREADS && Minimum::present; step *= 2)
        sum += __shfl_xor_sync(ALL_LANES, sum, step);
    run.scale = amax < BLOCK_FLOOR ? activation::ZERO_BLOCK_SCALE : amax / activation::LIMIT;
    run.sum = run.scale * float(sum);
    return run;
}
