// A row of logits, which a whole thread block reads as often as it needs: again from the cache.
#pragma once
#include "functions.cuh"
#include "reduce.cuh"

constexpr int RUN = 8;
#define MINUS_INFINITY __uint_as_float(0xff800000)

struct Logits {
    const u8* row;
    int size;

    // `visit` gets each run of the thread, and its first id. Past the row's end, a run has -inf.
    template <class Visit> DEVICE void each_run(Visit visit) const {
#pragma unroll 2
        for (int first = threadIdx.x * RUN; first < size; first += THREADS * RUN) {
            float run[RUN];
            load_run<X>(run, row + first * sizeof(X), size - first, MINUS_INFINITY);
            visit(run, first);
        }
    }

    // NaN if the row has one.
    DEVICE float top() const {
        float top = MINUS_INFINITY;
        each_run([&](const float (&run)[RUN], int) {
#pragma unroll
            for (int i = 0; i < RUN; ++i) top = larger_or_nan(top, run[i]);
        });
        return flush(reduce_amax<THREADS>(top));
    }
};

template <class T> DEVICE T block_sum(T own) {
    return reduce<THREADS>(own, [](T a, T b) { return a + b; });
}
