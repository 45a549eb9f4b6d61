// linear, for rows of at most COLUMNS elements, such as those of LoRA's B. A thread keeps ROWS rows
// of the weight in registers, and its block's tokens pass by them from shared memory.
#include "functions.cuh"

struct Arguments {
    const u8 *x, *weight;
    u8* out;
    i64 m, n, k, block_tokens;
};

// Each partial sum of linear.order then has at most two products, and adding those is one more
// level of the same tree. Partial sums that have none would stay +0, and are left out.
static_assert(COLUMNS <= 2 * LINEAR_LANES);

// linear.order, for the partial sums FIRST, FIRST + STEP and so on.
template <int FIRST, int STEP> DEVICE float sum(const float* x, const float (&w)[COLUMNS]) {
    if constexpr (STEP < COLUMNS)
        return sum<FIRST, 2 * STEP>(x, w) + sum<FIRST + STEP, 2 * STEP>(x, w);
    else
        return x[FIRST] * w[FIRST];
}

extern "C" __global__ void __launch_bounds__(THREADS) linear_short(const Arguments a) {
    __shared__ alignas(16) float x[MOST_TOKENS][COLUMNS];
    let_next_kernel_start();
    wait_for_previous_kernel();
    const i64 across = ceil_div(a.n, THREADS * ROWS), down = quotient(blockIdx.x, across);
    const i64 first = down * a.block_tokens,
              row = (blockIdx.x - down * across) * THREADS * ROWS + threadIdx.x;
    const int tokens = smaller(a.m - first, a.block_tokens);
    for (int i = threadIdx.x; i < tokens * COLUMNS; i += THREADS) {
        const int t = i / COLUMNS, j = i % COLUMNS;
        x[t][j] = j < a.k ? linear_factor<X>(a.x, (first + t) * a.k + j) : 0.0f;
    }
    float w[ROWS][COLUMNS];
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
        const i64 start = smaller(row + r * THREADS, a.n - 1) * a.k;
#pragma unroll
        for (int j = 0; j < COLUMNS; ++j)
            w[r][j] = j < a.k ? linear_factor<Weight>(a.weight, start + j) : 0.0f;
    }
    __syncthreads();
    u8* out = a.out + (first * a.n + row) * sizeof(X);
    for (int t = 0; t < tokens; ++t, out += a.n * sizeof(X)) {
#pragma unroll
        for (int r = 0; r < ROWS; ++r) {
            // The spec starts each sum at +0. That only turns a result of -0 into +0, as this does.
            if (row + r * THREADS < a.n)
                store_bits<X>(out, r * THREADS, downcast<X>(sum<0, 1>(x[t], w[r]) + 0.0f));
        }
    }
}
