// The folded matmul of an expanded weight, on Hopper.
//
// A thread block stays for many jobs. One thread fills a ring of stages, and two warpgroups take 64
// tokens each. One rescales its sums while the other's MMAs run.
#include "expanded_jobs.cuh"
#include "hopper.cuh"

constexpr int WARPGROUPS = 2, WARPS = 4 * WARPGROUPS;
// A multiprocessor has 512 registers for each thread of a warpgroup.
constexpr int PRODUCER_REGISTERS = 40, CONSUMER_REGISTERS = 232;
static_assert(THREADS == (WARPGROUPS + 1) * WARPGROUP && TOKENS == 16 * WARPS);

struct Shared {
    u8 stages[STAGES][STAGE_BYTES];
    JobRows rows[WARPGROUPS];
    Barrier filled[STAGES], emptied[STAGES];
};
extern __shared__ __align__(1024) u8 shared[];
static_assert(SHARED_BYTES >= sizeof(Shared));

DEVICE void fill_stages(Shared& memory, const Arguments& a) {
    Turn turn;
#pragma unroll 1
    for (u32 index = blockIdx.x; index < Job::count(a); index += gridDim.x) {
        const Job job(a, index);
        const u32 bytes = job.tiles * TILE_BYTES;
#pragma unroll 1
        for (u32 step = 0; step < job.k_tiles; ++step, turn.advance()) {
            u8* stage = memory.stages[turn.stage];
            Barrier& filled = memory.filled[turn.stage];
            memory.emptied[turn.stage].wait(turn.parity ^ 1);
            filled.arrive_expecting(X_TILE_BYTES + bytes);
            start_bulk_copy(stage, job.weights(a, step), bytes, filled);
            start_bulk_copy(stage + X_START, job.x(a, step), X_TILE_BYTES, filled);
        }
    }
}

DEVICE void multiply(int (&sums)[ROWS / 2], Shared& memory, Turn& turn, u32 k_tiles, int warp) {
#pragma unroll 1
    for (u32 step = 0; step < k_tiles; ++step, turn.advance()) {
        const u8* stage = memory.stages[turn.stage];
        const u32 lines = chunk_of(stage),
                  x = lines + (X_START + warp / 4 * (TOKENS / WARPGROUPS) * FOLD_BLOCK_ELEMS) / 16;
        memory.filled[turn.stage].wait(turn.parity);
        pin(sums);
        open_mma_group();
#pragma unroll
        for (int dot = 0; dot < DOTS; ++dot)
            start_mma(sums, swizzled_rows(x + 2 * dot), swizzled_rows(lines + 2 * dot),
                      step > 0 || dot > 0);
        close_mma_group();
        Ratios ratios(stage, 16 * warp);
        pin(ratios.of);
        wait_for_mmas<0>();
        pin(sums);
        memory.emptied[turn.stage].arrive();
        ratios.rescale(sums);
    }
}

DEVICE void take_jobs(Shared& memory, const Arguments& a, int warp) {
    constexpr int OWN_ROWS = ceil_div(ROWS, WARPGROUP);
    const u32 own = threadIdx.x % WARPGROUP;
    Turn turn;
    int sums[ROWS / 2] = {};
#pragma unroll 1
    for (u32 index = blockIdx.x; index < Job::count(a); index += gridDim.x) {
        const Job job(a, index);
        // These are loaded now, so that the stores at the end wait for nothing.
        LaneTokens tokens;
        tokens.load(a, job, 16 * warp);
        RowTerms terms[OWN_ROWS];
#pragma unroll
        for (int i = 0; i < OWN_ROWS; ++i)
            terms[i] = row_terms(a, 0, job.first_row(0) + i * WARPGROUP + own);
        multiply(sums, memory, turn, job.k_tiles, warp);
        // The first barrier waits for the last job's stores, which read the same rows.
        JobRows& rows = memory.rows[warp / 4];
        named_barrier<WARPGROUP>(1 + warp / 4);
#pragma unroll
        for (int i = 0; i < OWN_ROWS; ++i)
            if (i * WARPGROUP + own < ROWS) rows.set(i * WARPGROUP + own, terms[i]);
        named_barrier<WARPGROUP>(1 + warp / 4);
        tokens.store(sums, rows, a, job, 0);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) expanded_wgmma(const Arguments a) {
    Shared& memory = *(Shared*)shared;
    const int warp = uniform_warp();
    if (threadIdx.x < STAGES) {
        memory.filled[threadIdx.x].init(1);
        memory.emptied[threadIdx.x].init(WARPS * WARP);
    }
    __syncthreads();
    let_next_kernel_start();
    wait_for_previous_kernel();
    if (warp >= WARPS) {
        give_up_registers<PRODUCER_REGISTERS>();
        if (threadIdx.x == WARPS * WARP) fill_stages(memory, a);
    } else {
        take_registers<CONSUMER_REGISTERS>();
        take_jobs(memory, a, warp);
    }
}
