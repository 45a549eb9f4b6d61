// The folded matmul of an expanded weight, on GPUs that have int8 tensor cores and no wgmma.
//
// A thread block has one job, and each warp takes 64 tokens by 64 rows.
#include "expanded_jobs.cuh"

// An MMA takes 16 of the tokens.
constexpr int SIDE = 64, TOKEN_TILES = SIDE / 16;
static_assert(THREADS == ROWS && TOKENS == 2 * SIDE);

union Shared {
    u8 stages[STAGES][STAGE_BYTES];
    JobRows rows;
};
extern __shared__ __align__(1024) u8 shared[];
static_assert(SHARED_BYTES >= sizeof(Shared));

DEVICE void add_stage(int (&sums)[TOKEN_TILES][SIDE / 2], const u8* stage, int slot, int row) {
    const int lane = threadIdx.x % WARP;
    const u8 *lines = stage + row * FOLD_BLOCK_ELEMS,
             *slots = stage + X_START + slot * FOLD_BLOCK_ELEMS;
    u32 w[DOTS][SIDE / 8][2];
#pragma unroll
    for (int part = 0; part < TOKEN_TILES; ++part) {
        const Ratios ratios(stage, slot + 16 * part);
#pragma unroll
        for (int dot = 0; dot < DOTS; ++dot) {
            u32 x[2][2];
            load_matrices(
                x[0], x[1],
                slots + 16 * part * FOLD_BLOCK_ELEMS + chunk_start(lane % 16, 2 * dot + lane / 16));
#pragma unroll
            for (int j = 0; j < SIDE / 8 && part == 0; j += 2)
                load_matrices(w[dot][j], w[dot][j + 1],
                              lines + 8 * j * FOLD_BLOCK_ELEMS +
                                  chunk_start(lane / 16 * 8 + lane % 8, 2 * dot + lane / 8 % 2));
#pragma unroll
            for (int j = 0; j < SIDE / 8; ++j)
                mma_16x8x32((int (&)[4])sums[part][4 * j], {x[0][0], x[0][1], x[1][0], x[1][1]},
                            w[dot][j]);
        }
        ratios.rescale(sums[part]);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 256 / THREADS)
    expanded_mma(const Arguments a) {
    Shared& memory = *(Shared*)shared;
    const int warp = uniform_warp();
    const int slot = warp % 2 * SIDE, row = warp / 2 * SIDE;
    let_next_kernel_start();
    wait_for_previous_kernel();
    const Job job(a, blockIdx.x);
    const auto fetch = [&](u32 step) {
        u8* stage = memory.stages[step % STAGES];
        if (step < job.k_tiles) {
            start_copies<X_START>(stage, job.weights(a, step), job.tiles * TILE_BYTES);
            start_copies<X_TILE_BYTES>(stage + X_START, job.x(a, step), X_TILE_BYTES);
        }
        close_copy_group();
    };
#pragma unroll
    for (int step = 0; step < STAGES - 1; ++step) fetch(step);
    const RowTerms terms = row_terms(a, 0, job.first_row(0) + threadIdx.x);

    int sums[TOKEN_TILES][SIDE / 2] = {};
#pragma unroll 1
    for (u32 step = 0; step < job.k_tiles; ++step) {
        // After this, everyone's copies of this stage have arrived, and the last stage is read.
        wait_for_copies<STAGES - 2>();
        __syncthreads();
        // Copies delay the loads behind them, so they go last if another stage is on its way.
        if (STAGES == 2) fetch(step + 1);
        add_stage(sums, memory.stages[step % STAGES], slot, row);
        if (STAGES > 2) fetch(step + STAGES - 1);
    }
    LaneTokens tokens[TOKEN_TILES];
#pragma unroll
    for (int part = 0; part < TOKEN_TILES; ++part) tokens[part].load(a, job, slot + 16 * part);
    __syncthreads();
    memory.rows.set(threadIdx.x, terms);
    __syncthreads();
#pragma unroll
    for (int part = 0; part < TOKEN_TILES; ++part)
        tokens[part].store(sums[part], memory.rows, a, job, row);
}
