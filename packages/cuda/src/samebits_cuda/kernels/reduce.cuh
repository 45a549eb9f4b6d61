// Reductions over the threads of a block.
#pragma once
#include "ptx.cuh"

// Combines the values of COUNT neighbouring threads, and gives all of them the result. Every thread
// of the block must call it. `combine` is exact, so the order does not matter.
template <int COUNT, class T, class Combine> DEVICE T reduce(T value, Combine combine) {
#pragma unroll
    for (int step = 1; step < smaller(COUNT, WARP); step *= 2) {
        value = combine(value, __shfl_xor_sync(ALL_LANES, value, step));
    }
    if constexpr (COUNT > WARP) {
        __shared__ T of_warps[THREADS / WARP];
        __syncthreads();  // An earlier call may still be reading.
        if (threadIdx.x % WARP == 0) of_warps[threadIdx.x / WARP] = value;
        __syncthreads();
#pragma unroll
        for (int i = 0; i < COUNT / WARP; ++i) {
            const T other = of_warps[threadIdx.x / COUNT * (COUNT / WARP) + i];
            value = i ? combine(value, other) : other;
        }
    }
    return value;
}

// The sum of this lane's value and those of the lanes before it.
template <class T> DEVICE T warp_prefix_sum(T value) {
#pragma unroll
    for (int step = 1; step < WARP; step *= 2) {
        const T before = __shfl_up_sync(ALL_LANES, value, step);
        if (threadIdx.x % WARP >= step) value += before;
    }
    return value;
}

template <int COUNT> DEVICE float reduce_amax(float largest) {
    return reduce<COUNT>(largest, [](float a, float b) { return larger_or_nan(a, b); });
}
