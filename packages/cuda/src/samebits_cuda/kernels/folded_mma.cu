// The folded matmul, for many tokens on cards that have int8 tensor cores and no wgmma.
//
// A thread block has one job. Each warp takes WARP_TILES tiles of rows by all its slots, so a
// weight is folded once, and a fragment of x serves that many MMAs.
#include "folded_jobs.cuh"

constexpr int WARP_TILES = ROW_TILES * WARP / THREADS;

union Shared {
    u8 stages[STAGES][STAGE_BYTES];
    Transposed transposed[THREADS / WARP];
};
extern __shared__ __align__(1024) u8 shared[];
static_assert(SHARED_BYTES >= sizeof(Shared));

// By the whole thread block.
template <int MOST> DEVICE void start_copies(u8* to, const u8* from, u32 bytes) {
#pragma unroll
    for (int first = 0; first < MOST; first += 16 * THREADS) {
        const u32 at = first + 16 * threadIdx.x;
        if (at < bytes) start_copy(to + at, from + at);
    }
}

DEVICE void add_stage(Sums (&sums)[WARP_TILES], const u8* stage, int first_tile,
                      const float (&factors)[WARP_TILES][2]) {
    const int lane = threadIdx.x % WARP;
    FoldedCodes codes[WARP_TILES];
#pragma unroll
    for (int i = 0; i < WARP_TILES; ++i) {
        PackedTile(stage + X_TILE_BYTES + (first_tile + i) * TILE_BYTES).fold(codes[i], factors[i]);
        to_signed(codes[i], codes[i]);
    }
#pragma unroll
    for (int j = 0; j < TOKENS / TILE_TOKENS; ++j) {
        u32 x[DOTS][2];
#pragma unroll
        for (int dot = 0; dot < DOTS; dot += 2)
            load_matrices(x[dot], x[dot + 1],
                          stage + j * TILE_TOKENS * FOLD_BLOCK_ELEMS +
                              chunk_start(lane % 8, 2 * dot + lane / 8));
#pragma unroll
        for (int turn = 0; turn < DOTS * WARP_TILES; ++turn) {
            const int dot = turn / WARP_TILES, i = turn % WARP_TILES;
            mma_16x8x32((int (&)[4])sums[i][4 * j], codes[i][dot], x[dot]);
        }
    }
#pragma unroll
    for (int turn = 0; turn < TOKENS / 16 * WARP_TILES; ++turn)
        rescale(sums[turn % WARP_TILES], stage, turn / WARP_TILES);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) folded_mma(const Arguments a) {
    Shared& memory = *(Shared*)shared;
    const int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0);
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
    float factors[WARP_TILES][2];
#pragma unroll
    for (int i = 0; i < WARP_TILES; ++i) job.load_factors(factors[i], a, warp * WARP_TILES + i);

    Sums sums[WARP_TILES] = {};
#pragma unroll 1
    for (u32 step = 0; step < job.k_tiles; ++step) {
        // After this, everyone's copies of this stage have arrived, and the last stage is read.
        wait_for_copies<STAGES - 2>();
        __syncthreads();
        fetch(step + STAGES - 1);
        add_stage(sums, memory.stages[step % STAGES], warp * WARP_TILES, factors);
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < WARP_TILES; ++i)
        store_tile(sums[i], memory.transposed[warp], a, job, warp * WARP_TILES + i);
}
