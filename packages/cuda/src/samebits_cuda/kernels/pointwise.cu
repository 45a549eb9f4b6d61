// add or, if GATED, silu_mul. A thread takes RUN neighbouring elements of a row.
#include "functions.cuh"

struct Arguments {
    const u8 *first, *second;
    u8* out;
    i64 m, k, first_stride, second_stride;
};

DEVICE float silu_mul(float gate, float up) {
    constexpr float MOST = SILU_MUL_LARGEST_POWER;
    const float z = -gate * LOG2_E, e = exact_exp2(fminf(fmaxf(z, -MOST), MOST));
    const float s = z >= MOST ? 0.0f : gate / (1.0f + e);
    return floored(s, SILU_MUL_FACTOR_FLOOR) * floored(up, SILU_MUL_FACTOR_FLOOR);
}

extern "C" __global__ void __launch_bounds__(THREADS) pointwise(const Arguments a) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    const i64 row_runs = ceil_div(a.k, RUN), row = quotient(thread_index(), row_runs);
    const i64 column = (thread_index() - row * row_runs) * RUN;
    if (row >= a.m) return;
    const int valid = valid_items(column, a.k, RUN);
    float x[RUN], y[RUN];
    load_run<X>(x, a.first + (row * a.first_stride + column) * sizeof(X), valid);
    load_run<X>(y, a.second + (row * a.second_stride + column) * sizeof(X), valid);
#pragma unroll
    for (int i = 0; i < RUN; ++i)
        x[i] = GATED ? silu_mul(x[i], y[i]) : flush(flush(x[i]) + flush(y[i]));
    store_run<X>(a.out + (row * a.k + column) * sizeof(X), x, valid);
}
