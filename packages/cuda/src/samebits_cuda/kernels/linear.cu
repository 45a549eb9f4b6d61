// linear, for long rows such as those of LoRA's A. A warp takes TILE x TILE results, and each of
// its threads has one partial sum of each.
#include "functions.cuh"

struct Arguments {
    const u8 *x, *weight;
    u8* out;
    i64 m, n, k;
};

static_assert(LINEAR_LANES == WARP);
// There are few warps, so each hides the latency of its loads by unrolling.
constexpr int UNROLLED = TILE == 1 ? 16 : 4;

extern "C" __global__ void __launch_bounds__(THREADS) linear(const Arguments a) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    const i64 job = thread_index() / WARP, across = ceil_div(a.n, TILE),
              down = quotient(job, across);
    const i64 token = down * TILE, row = (job - down * across) * TILE;
    if (token >= a.m) return;
    const int lane = threadIdx.x % WARP;
    const u8 *xs[TILE], *weights[TILE];
#pragma unroll
    for (int i = 0; i < TILE; ++i) {  // Rows past the last repeat it.
        xs[i] = a.x + smaller(token + i, a.m - 1) * a.k * sizeof(X);
        weights[i] = a.weight + smaller(row + i, a.n - 1) * a.k * sizeof(Weight);
    }
    float sums[TILE * TILE] = {};
#pragma unroll UNROLLED
    for (int column = lane; column < int(a.k); column += WARP) {
        float x[TILE], w[TILE];
#pragma unroll
        for (int i = 0; i < TILE; ++i) {
            x[i] = linear_factor<X>(xs[i], column);
            w[i] = linear_factor<Weight>(weights[i], column);
        }
#pragma unroll
        for (int i = 0; i < TILE * TILE; ++i) sums[i] += x[i / TILE] * w[i % TILE];
    }
#pragma unroll
    for (int i = 0; i < TILE * TILE; ++i) {
#pragma unroll
        for (int half = WARP / 2; half > 0; half /= 2)  // linear.order
            sums[i] += __shfl_xor_sync(ALL_LANES, sums[i], half);
        if (lane == i % WARP && token + i / TILE < a.m && row + i % TILE < a.n)
            store_bits<X>(a.out, (token + i / TILE) * a.n + row + i % TILE, downcast<X>(sums[i]));
    }
}
