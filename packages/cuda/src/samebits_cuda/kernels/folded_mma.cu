// The folded matmul of a packed weight, on GPUs that have int8 tensor cores and no wgmma.
//
// A thread block has one job. Each warp takes WARP_TILES tiles of rows by all its slots, so a
// weight is folded once, and a fragment of x serves that many MMAs.
#include "folded_stores.cuh"

static_assert(THREADS == WARPGROUPS * WARPGROUP);

union Shared {
    u8 stages[STAGES][STAGE_BYTES];
    StoreMemory warpgroups[WARPGROUPS];
};
extern __shared__ __align__(1024) u8 shared[];
static_assert(SHARED_BYTES >= sizeof(Shared));

DEVICE void add_stage(Sums (&sums)[WARP_TILES], const u8* stage, int warp, const JobTerms& terms) {
    const int lane = threadIdx.x % WARP;
    FoldedCodes codes[WARP_TILES];
#pragma unroll
    for (int i = 0; i < WARP_TILES; ++i) {
        const u8* tile = stage + X_TILE_BYTES + (warp * WARP_TILES + i) * TILE_BYTES;
        terms.fold(codes[i], tile, i);
        to_signed(codes[i], codes[i]);
    }
    // Sixteen slots at a time make enough independent sums to cover an MMA's latency.
#pragma unroll
    for (int group = 0; group < TOKENS / 16; ++group) {
        const Chunk<16> ratios = ratios_of(stage, group);
        u32 x[DOTS][2][2];
#pragma unroll
        for (int dot = 0; dot < DOTS; ++dot)
            load_matrices(x[dot][0], x[dot][1],
                          stage + 16 * group * FOLD_BLOCK_ELEMS +
                              chunk_start(lane / 16 * 8 + lane % 8, 2 * dot + lane / 8 % 2));
#pragma unroll
        for (int turn = 0; turn < DOTS * 2 * WARP_TILES; ++turn) {
            const int dot = turn / (2 * WARP_TILES), j = turn % 2, i = turn / 2 % WARP_TILES;
            mma_16x8x32((int (&)[4])sums[i][8 * group + 4 * j], codes[i][dot], x[dot][j]);
        }
#pragma unroll
        for (int i = 0; i < WARP_TILES; ++i) rescale(sums[i], group, ratios);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) folded_mma(const Arguments a) {
    Shared& memory = *(Shared*)shared;
    const int warp = uniform_warp();
    let_next_kernel_start();
    wait_for_previous_kernel();
    if (blockIdx.x >= Job::count(a)) return;
    const Job job(a, blockIdx.x);
    const auto fetch = [&](u32 step) {
        u8* stage = memory.stages[step % STAGES];
        if (step < job.k_tiles) {
            start_copies<X_TILE_BYTES>(stage, job.x(a, step), X_TILE_BYTES);
            start_copies<ROW_TILES * TILE_BYTES>(stage + X_TILE_BYTES, job.weights(a, step),
                                                 job.tiles * TILE_BYTES);
        }
        close_copy_group();
    };
#pragma unroll
    for (int step = 0; step < STAGES - 1; ++step) fetch(step);
    const JobTerms terms(a, job, warp);

    Sums sums[WARP_TILES] = {};
#pragma unroll 1
    for (u32 step = 0; step < job.k_tiles; ++step) {
        // After this, everyone's copies of this stage have arrived, and the last stage is read.
        wait_for_copies<STAGES - 2>();
        __syncthreads();
        fetch(step + STAGES - 1);
        add_stage(sums, memory.stages[step % STAGES], warp, terms);
    }
    __syncthreads();
    store_job(sums, terms, memory.warpgroups[warp / 4], a, job, warp);
}
