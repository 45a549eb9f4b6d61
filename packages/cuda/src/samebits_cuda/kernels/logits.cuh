// A row of logits, which is gone through several times. Each thread keeps RUNS runs in registers
// or, if that is 0, reads its runs again from the cache.
#pragma once
#include "functions.cuh"
#include "reduce.cuh"

// As f32, a warp's runs are whole sectors, each with one access.
constexpr int RUN = 4;

struct Logits {
    const u8* row;
    int size;
    Chunk<RUN * sizeof(X)> kept[larger(RUNS, 1)];

    DEVICE Logits(const u8* rows, i64 size) : row(rows + own_row() * size * sizeof(X)), size(size) {
#pragma unroll
        for (int run = 0; run < RUNS; ++run) kept[run] = load(first_of(run));
    }

    DEVICE static int first_of(int run) { return (run * CLUSTER_THREADS + thread_in_row()) * RUN; }
    DEVICE Chunk<RUN * sizeof(X)> load(int first) const {
        return load_chunk<RUN * sizeof(X)>(row + first * sizeof(X),
                                           (size - first) * int(sizeof(X)));
    }

    // `visit` gets each run of the thread, and its first id. Past the row's end, a run has -inf.
    template <class Visit> DEVICE void each_run(Visit visit) const {
        const auto show = [&](const Chunk<RUN * sizeof(X)>& chunk, int first) {
            float run[RUN];
#pragma unroll
            for (int i = 0; i < RUN; ++i)
                run[i] = ALIGNED || first + i < size ? upcast<X>(chunk.get<8 * sizeof(X)>(i))
                                                     : MINUS_INFINITY;
            visit(run, first);
        };
#pragma unroll
        for (int run = 0; run < RUNS; ++run)
            if (first_of(run) < size) show(kept[run], first_of(run));
#pragma unroll 4
        for (int first = first_of(0); first < (RUNS ? 0 : size); first += CLUSTER_THREADS * RUN)
            show(load(first), first);
    }

    // NaN if the row has one. It may be subnormal.
    DEVICE float top() const {
        float top = MINUS_INFINITY;
        each_run([&](const float (&run)[RUN], int) {
#pragma unroll
            for (int i = 0; i < RUN; ++i) top = larger_or_nan(top, run[i]);
        });
        return reduce_row(top, LargestOrNan{});
    }
};
