// The floats of one token, in the registers of a thread block or a cluster, ready to be folded.
// Eight threads share a block of x, and each has X_RUN elements of RUNS blocks.
//
// If NORMED or GATED, they are first made as normed_matmul or gated_matmul says.
#pragma once
#include "norm.cuh"

constexpr int BLOCK_THREADS = FOLD_BLOCK_ELEMS / X_RUN;

DEVICE u32 block_of(int run) { return (run * CLUSTER_THREADS + thread_in_row()) / BLOCK_THREADS; }

// The thread's elements of a block: consecutive ones, or those of one chunk of an x tile.
template <class T, int PIECES> struct Run {
    static constexpr int PIECE = X_RUN / PIECES;
    Chunk<PIECE * sizeof(T)> pieces[PIECES];

    DEVICE static int column(int run, int piece) {
        return block_of(run) * FOLD_BLOCK_ELEMS + 32 * piece + threadIdx.x % BLOCK_THREADS * PIECE;
    }
    DEVICE void load(const u8* row, int run, int k) {
#pragma unroll
        for (int i = 0; i < PIECES; ++i)
            pieces[i] = load_chunk<sizeof(pieces[0])>(row + column(run, i) * sizeof(T),
                                                      (k - column(run, i)) * int(sizeof(T)));
    }
    DEVICE void store(u8* row, int run, int k) const {
#pragma unroll
        for (int i = 0; i < PIECES; ++i)
            store_chunk(row + column(run, i) * sizeof(T), pieces[i],
                        (k - column(run, i)) * int(sizeof(T)));
    }
    DEVICE float operator[](int i) const {
        return upcast<T>(pieces[i / PIECE].template get<8 * sizeof(T)>(i % PIECE));
    }
    // Each element becomes `function` of it and the other run's, rounded to a T.
    template <class Function> DEVICE void combine(const Run& other, Function function) {
#pragma unroll
        for (int piece = 0; piece < PIECES; ++piece) {
            float y[PIECE];
#pragma unroll
            for (int i = 0; i < PIECE; ++i)
                y[i] = function((*this)[piece * PIECE + i], other[piece * PIECE + i]);
            pieces[piece] = downcast_all<T, PIECE>(y);
        }
    }
};

// The norm's weight is the one operand that the kernel ahead has not left in the cache.
template <class T> DEVICE void prefetch_norm(const Source& from, int k) {
    if (NORMED && 128 * thread_in_row() < k * sizeof(T))
        prefetch(from.weight + 128 * thread_in_row());
}

// Past K, every step leaves zeros, unless the whole token is NaN.
template <class T, int PIECES>
DEVICE void load_token(Run<T, PIECES> (&x)[RUNS], const Source& from, i64 token, int k) {
    Run<T, PIECES> other[RUNS], weight[RUNS];
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
        x[run].load(from.x + token * from.x_stride * sizeof(T), run, k);
        if (NORMED || GATED)
            other[run].load(from.other + token * from.other_stride * sizeof(T), run, k);
        if (NORMED) weight[run].load(from.weight, run, k);
    }
#pragma unroll
    for (int run = 0; run < RUNS && (NORMED || GATED); ++run) {
        if (GATED && run > 0 && block_of(run) * FOLD_BLOCK_ELEMS >= k) break;
        x[run].combine(other[run], [](float a, float b) {
            return GATED ? silu_mul(a, b) : residual_add(a, b);
        });
        if (NORMED) x[run].store(from.sum + token * k * sizeof(T), run, k);
    }
    if constexpr (NORMED) {
        Norm norm;
#pragma unroll
        for (int i = 0; i < RUNS * X_RUN; ++i) norm.measure(x[i / X_RUN][i % X_RUN]);
        norm.find_scale();
#pragma unroll
        for (int i = 0; i < RUNS * X_RUN; ++i) norm.add_square(x[i / X_RUN][i % X_RUN]);
        norm.find_factor(k, __uint_as_float(from.eps_bits));
#pragma unroll
        for (int run = 0; run < RUNS; ++run)
            x[run].combine(weight[run], [&](float own, float w) { return norm.apply(own, w); });
    }
}
