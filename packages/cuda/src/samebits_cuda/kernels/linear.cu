// linear. SHARING neighbouring threads take TILE x TILE results, and divide their partial sums
// among them: a whole warp for long rows, and a thread alone for short ones.
#include "functions.cuh"

struct Arguments {
    const u8 *x, *weight;
    u8* out;
    i64 m, n, k;
};

constexpr int OWN = LINEAR_LANES / SHARING;

// Rows past the last repeat it.
template <class T> DEVICE float factor(const u8* matrix, i64 row, i64 rows, i64 k, int column) {
    if (column >= k) return 0.0f;
    return floored(upcast<T>(load_bits<T>(matrix, smaller(row, rows - 1) * k + column)),
                   LINEAR_FACTOR_FLOOR);
}

extern "C" __global__ void __launch_bounds__(THREADS) linear(const Arguments a) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    const i64 job = thread_index() / SHARING, across = ceil_div(a.n, TILE),
              down = quotient(job, across);
    const i64 token = down * TILE, row = (job - down * across) * TILE;
    if (token >= a.m) return;
    float sums[TILE * TILE][OWN] = {};
    for (int first = 0; first < a.k; first += LINEAR_LANES) {
#pragma unroll
        for (int j = 0; j < OWN; ++j) {
            const int column = first + j * SHARING + threadIdx.x % SHARING;
            float x[TILE], w[TILE];
#pragma unroll
            for (int i = 0; i < TILE; ++i) {
                x[i] = factor<X>(a.x, token + i, a.m, a.k, column);
                w[i] = factor<Weight>(a.weight, row + i, a.n, a.k, column);
            }
#pragma unroll
            for (int i = 0; i < TILE * TILE; ++i) sums[i][j] += x[i / TILE] * w[i % TILE];
        }
    }
#pragma unroll
    for (int i = 0; i < TILE * TILE; ++i) {
        // linear.order: the halves meet within the thread first, and then between threads.
#pragma unroll
        for (int half = OWN / 2; half > 0; half /= 2) {
#pragma unroll
            for (int j = 0; j < half; ++j) sums[i][j] += sums[i][j + half];
        }
#pragma unroll
        for (int half = SHARING / 2; half > 0; half /= 2)
            sums[i][0] += __shfl_xor_sync(ALL_LANES, sums[i][0], half);
        if (threadIdx.x % SHARING == i % SHARING && token + i / TILE < a.m && row + i % TILE < a.n)
            store_bits<X>(a.out, (token + i / TILE) * a.n + row + i % TILE,
                          downcast<X>(sums[i][0]));
    }
}
