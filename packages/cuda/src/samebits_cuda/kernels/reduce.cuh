// Reductions over the threads of a block, and over the blocks of a cluster.
#pragma once
#include "ptx.cuh"

// Each is exact, so the order does not matter.
struct Plus {
    template <class T> DEVICE T operator()(T a, T b) const { return a + b; }
};
struct Largest {
    template <class T> DEVICE T operator()(T a, T b) const { return larger(a, b); }
    DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
};
struct LargestOrNan {
    DEVICE float operator()(float a, float b) const { return larger_or_nan(a, b); }
};

// Combines the values of COUNT neighbouring threads, and gives all of them the result. Every thread
// of the block must call it.
template <int COUNT, class T, class Combine> DEVICE T reduce(T value, Combine combine) {
    if constexpr (COUNT > WARP) {
        constexpr int WARPS = COUNT / WARP;
        __shared__ T of_warps[THREADS / WARP];
        value = reduce<WARP>(value, combine);
        __syncthreads();  // An earlier call may still be reading.
        if (threadIdx.x % WARP == 0) of_warps[threadIdx.x / WARP] = value;
        __syncthreads();
        const T* own = of_warps + threadIdx.x / COUNT * WARPS;
        if constexpr (WARPS > 8) return reduce<WARPS>(own[threadIdx.x % WARPS], combine);
#pragma unroll
        for (int i = 0; i < WARPS; ++i) value = i ? combine(value, own[i]) : own[i];
#if __CUDA_ARCH__ >= 800
    } else if constexpr (COUNT == WARP && (same<T, int> || same<T, u32>) && same<Combine, Plus>) {
        return __reduce_add_sync(ALL_LANES, value);
    } else if constexpr (COUNT == WARP && same<T, u32> && same<Combine, Largest>) {
        return __reduce_max_sync(ALL_LANES, value);
#endif
    } else {
#pragma unroll
        for (int step = 1; step < COUNT; step *= 2)
            value = combine(value, __shfl_xor_sync(ALL_LANES, value, step));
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
    return reduce<COUNT>(largest, LargestOrNan{});
}

// With few rows, a cluster of CLUSTER thread blocks shares each. Only Hopper and later have those.
#if __CUDA_ARCH__ >= 900
#define CLUSTERED __cluster_dims__(CLUSTER, 1, 1)
#else
#define CLUSTERED
#endif

constexpr int CLUSTER_THREADS = CLUSTER * THREADS;
DEVICE u32 own_row() { return blockIdx.x / CLUSTER; }
DEVICE u32 thread_in_row() { return blockIdx.x % CLUSTER * THREADS + threadIdx.x; }

// Combines a thread's value with that of the same thread in each other block of the cluster. If it
// is the same throughout a block, COUNT may be 1.
template <int COUNT, class T, class Combine> DEVICE T reduce_cluster(T value, Combine combine) {
#if __CUDA_ARCH__ >= 900
    if constexpr (CLUSTER > 1) {
        __shared__ T values[COUNT];
        if (threadIdx.x < COUNT) values[threadIdx.x] = value;
        __cluster_barrier_arrive(), __cluster_barrier_wait();
#pragma unroll
        for (int rank = 0; rank < CLUSTER; ++rank) {
            const T other =
                ((const T*)__cluster_map_shared_rank(values, rank))[threadIdx.x % COUNT];
            value = rank ? combine(value, other) : other;
        }
        // No block may write again, or end, while another still reads.
        __cluster_barrier_arrive(), __cluster_barrier_wait();
    }
#endif
    return value;
}

template <class T, class Combine> DEVICE T reduce_row(T value, Combine combine) {
    return reduce_cluster<1>(reduce<THREADS>(value, combine), combine);
}
