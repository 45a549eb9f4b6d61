// For grouped_matmul: gives each pair of a token and an expert a slot of the x tiles, so that a
// tile has one expert. Indices out of range count as one more expert. One thread block does it all.
//
// The atomics leave the order within an expert open, which changes no result.
#include "memory.cuh"
#include "ptx.cuh"

struct Arguments {
    const int* experts;
    int *slots, *pairs;  // Only the slots without a pair are marked in `pairs` here.
    int* tile_experts;   // How many x tiles there are, and then the expert of each.
    i64 pair_count, expert_count;
};

// Their loads are in flight together.
constexpr int TURNS = 8;

// With RANKED, `slots` has each pair's place among those of its expert.
template <bool RANKED, class Visit> DEVICE void each_pair(const Arguments& a, Visit visit) {
    for (u32 first = threadIdx.x; first < a.pair_count; first += TURNS * THREADS) {
        u32 experts[TURNS], ranks[TURNS] = {};
#pragma unroll
        for (int i = 0; i < TURNS; ++i) {
            const u32 pair = first + i * THREADS < a.pair_count ? first + i * THREADS : first;
            experts[i] = smaller(u32(a.experts[pair]), u32(a.expert_count));
            if (RANKED) ranks[i] = a.slots[pair];
        }
#pragma unroll
        for (int i = 0; i < TURNS; ++i)
            if (first + i * THREADS < a.pair_count)
                visit(first + i * THREADS, experts[i], ranks[i]);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) sort_pairs(const Arguments a) {
    __shared__ u32 counts[MOST_EXPERTS + 1], first_slots[MOST_EXPERTS + 1], tile_count;
    let_next_kernel_start();
    for (u32 expert = threadIdx.x; expert <= a.expert_count; expert += THREADS) counts[expert] = 0;
    if (threadIdx.x == 0) tile_count = 0;
    __syncthreads();
    wait_for_previous_kernel();
    each_pair<false>(
        a, [&](u32 pair, u32 expert, u32) { a.slots[pair] = atomicAdd(&counts[expert], 1); });
    __syncthreads();
    for (u32 expert = threadIdx.x; expert <= a.expert_count; expert += THREADS)
        first_slots[expert] = TOKENS * atomicAdd(&tile_count, ceil_div(counts[expert], TOKENS));
    __syncthreads();
    if (threadIdx.x == 0) a.tile_experts[0] = tile_count;
    for (u32 expert = threadIdx.x / WARP; expert <= a.expert_count; expert += THREADS / WARP) {
        const u32 first = first_slots[expert], count = counts[expert],
                  tiles = ceil_div(count, TOKENS);
        for (u32 i = threadIdx.x % WARP; i < tiles; i += WARP)
            a.tile_experts[1 + first / TOKENS + i] = expert;
        for (u32 i = count + threadIdx.x % WARP; i < tiles * TOKENS; i += WARP)
            a.pairs[first + i] = -1;
    }
    each_pair<true>(
        a, [&](u32 pair, u32 expert, u32 rank) { a.slots[pair] = first_slots[expert] + rank; });
}
