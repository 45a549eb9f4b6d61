// center, first part: one pass of the sum of quantize.nested_offset.
//
// That sum is a balanced tree, so a thread block can take THREADS * RUN neighbouring leaves, and
// the next pass its results. The FIRST pass reads the scales, and leaves out the outer blocks with
// a NaN.
#include "floats.cuh"
#include "memory.cuh"

struct Arguments {
    const u8* values;
    const i64* kept;  // How many scales each value stands for.
    float* sums;
    i64 *sums_kept, count;
};

constexpr int OUTER_THREADS = BLOCK_ELEMS / RUN, WARPS = THREADS / WARP;
static_assert(X_FILL == 0 && OUTER_THREADS <= WARP);

template <int COUNT, class T> DEVICE T add_in_pairs(const T* values) {
    if constexpr (COUNT == 1)
        return values[0];
    else
        return add_in_pairs<COUNT / 2>(values) + add_in_pairs<COUNT / 2>(values + COUNT / 2);
}

// Both lanes of a pair get the same bits, since a + b is b + a.
template <int FROM, int TO, class T> DEVICE T add_lanes(T value) {
#pragma unroll
    for (int step = FROM; step < TO; step *= 2) value += __shfl_xor_sync(ALL_LANES, value, step);
    return value;
}

extern "C" __global__ void __launch_bounds__(THREADS) add_scales(const Arguments a) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    const i64 first = thread_index() * RUN;
    const int valid = valid_items(first, a.count, RUN);
    const auto chunk =
        load_chunk<RUN * sizeof(float)>(a.values + first * sizeof(float), valid * sizeof(float));
    float values[RUN];
    i64 kept = FIRST ? valid : 0;
#pragma unroll
    for (int i = 0; i < RUN; ++i) {
        values[i] = __uint_as_float(chunk.word[i]);
        if (!FIRST && i < valid) kept += a.kept[first + i];
    }
    float sum = add_lanes<1, OUTER_THREADS>(add_in_pairs<RUN>(values));
    // No scale is negative, so only a NaN makes a NaN.
    if (FIRST && sum != sum) sum = 0.0f, kept = 0;
    sum = add_lanes<OUTER_THREADS, WARP>(sum), kept = add_lanes<1, WARP>(kept);

    __shared__ float sums[WARPS];
    __shared__ i64 sums_kept[WARPS];
    if (threadIdx.x % WARP == 0)
        sums[threadIdx.x / WARP] = sum, sums_kept[threadIdx.x / WARP] = kept;
    __syncthreads();
    if (threadIdx.x > 0) return;
    a.sums[blockIdx.x] = add_in_pairs<WARPS>(sums);
    a.sums_kept[blockIdx.x] = add_in_pairs<WARPS>(sums_kept);
}
