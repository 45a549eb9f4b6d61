// add or, if GATED, silu_mul. A thread block takes a part of one row, and a thread RUNS runs of it.
#include "functions.cuh"

struct Arguments {
    const u8 *first, *second;
    u8* out;
    i64 k, row_blocks, first_stride, second_stride;
};

extern "C" __global__ void __launch_bounds__(THREADS) pointwise(const Arguments a) {
    let_next_kernel_start();
    const u32 row = blockIdx.x / u32(a.row_blocks), part = blockIdx.x % u32(a.row_blocks);
    const i64 start = i64(part) * (THREADS * RUNS * RUN);
    const int count = valid_items(start, a.k, THREADS * RUNS * RUN);
    const u8 *first = a.first + (row * a.first_stride + start) * sizeof(X),
             *second = a.second + (row * a.second_stride + start) * sizeof(X);
    const auto column = [](int run) { return int(run * THREADS + threadIdx.x) * RUN; };
    wait_for_previous_kernel();
    float x[RUNS][RUN], y[RUNS][RUN];
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
        load_run<X>(x[run], first + column(run) * sizeof(X), count - column(run));
        load_run<X>(y[run], second + column(run) * sizeof(X), count - column(run));
    }
#pragma unroll
    for (int run = 0; run < RUNS && column(run) < count; ++run) {
#pragma unroll
        for (int i = 0; i < RUN; ++i)
            x[run][i] = (GATED ? silu_mul : residual_add)(x[run][i], y[run][i]);
        store_run<X>(a.out + (row * a.k + start + column(run)) * sizeof(X), x[run],
                     count - column(run));
    }
}
