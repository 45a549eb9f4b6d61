// The folded matmul of a packed weight, on Hopper.
//
// A thread block stays for many jobs. One thread fills a ring of stages, and each other warpgroup
// multiplies 64 rows. It folds the next K tile while its MMAs run, and rescales its sums while
// another warpgroup's do.
#include "folded_stores.cuh"
#include "hopper.cuh"

static_assert(WARP_TILES == 1 && THREADS == (WARPGROUPS + 1) * WARPGROUP);

struct Shared {
    u8 stages[STAGES][STAGE_BYTES];
    StoreMemory warpgroups[WARPGROUPS];
    Barrier filled[STAGES], emptied[STAGES];
};
extern __shared__ __align__(1024) u8 shared[];
static_assert(SHARED_BYTES >= sizeof(Shared));

DEVICE void fetch_weights(Shared& memory, u32 stage, const Arguments& a, const Job& job, u32 step) {
    memory.filled[stage].arrive_expecting(X_TILE_BYTES + job.tiles * TILE_BYTES);
    u8* to = memory.stages[stage] + X_TILE_BYTES;
    const u32 bytes = job.tiles * TILE_BYTES;
    if (!GROUPED && a.m <= TOKENS)
        start_bulk_copy(to, job.weights(a, step), bytes, memory.filled[stage], evict_first());
    else
        start_bulk_copy(to, job.weights(a, step), bytes, memory.filled[stage]);
}

DEVICE void fill_stages(Shared& memory, const Arguments& a) {
    // Packed weights do not come from the kernel that folds x, so they can start before it ends.
    u32 early = 0;
    if constexpr (!GROUPED) {
        const Job first(a, blockIdx.x);
#pragma unroll 1
        for (; early < smaller(first.k_tiles, u32(STAGES)); ++early)
            fetch_weights(memory, early, a, first, early);
    }
    wait_for_previous_kernel();
    Turn turn;
#pragma unroll 1
    for (u32 index = blockIdx.x; index < Job::count(a); index += gridDim.x, early = 0) {
        const Job job(a, index);
#pragma unroll 1
        for (u32 step = 0; step < job.k_tiles; ++step, turn.advance()) {
            if (step >= early) {
                memory.emptied[turn.stage].wait(turn.parity ^ 1);
                fetch_weights(memory, turn.stage, a, job, step);
            }
            start_bulk_copy(memory.stages[turn.stage], job.x(a, step), X_TILE_BYTES,
                            memory.filled[turn.stage]);
        }
    }
}

// Loads are slow while another warpgroup's MMAs read shared memory. So as many ratios as there are
// registers for are asked for before they are needed.
constexpr int GROUPS = TOKENS / 16, EARLY_GROUPS = smaller(GROUPS, WARPGROUPS == 3 ? 2 : 8);
// Four warpgroups cover one another's MMAs, and are quicker if each keeps to one K tile.
constexpr bool AHEAD = WARPGROUPS < 4;

DEVICE void multiply(Sums& sums, Shared& memory, Turn& turn, const JobTerms& terms, u32 k_tiles,
                     int tile) {
    FoldedCodes next, codes;
    const auto weights = [&] {
        memory.filled[turn.stage].wait(turn.parity);
        return memory.stages[turn.stage] + X_TILE_BYTES + tile * TILE_BYTES;
    };
    if (AHEAD && k_tiles) terms.fold(next, weights(), 0);
#pragma unroll 1
    for (u32 left = k_tiles; left > 0; --left) {
        const u32 own = turn.stage;
        if (!AHEAD) terms.fold(next, weights(), 0);
        to_signed(codes, next);
#pragma unroll
        for (int dot = 0; dot < DOTS; ++dot) pin(codes[dot]);
        pin(sums);
        open_mma_group();
#pragma unroll
        for (int dot = 0; dot < DOTS; ++dot)
            start_mma(sums, codes[dot], swizzled_rows(chunk_of(memory.stages[own]) + 2 * dot),
                      true);
        close_mma_group();
        turn.advance();
        Chunk<16> ratios[GROUPS];
#pragma unroll
        for (int group = 0; group < EARLY_GROUPS; ++group)
            ratios[group] = ratios_of(memory.stages[own], group);
        if (AHEAD && left > 1) terms.fold(next, weights(), 0);
#pragma unroll
        for (int group = 0; group < EARLY_GROUPS; ++group) pin(ratios[group].word);
#pragma unroll
        for (int dot = 0; dot < DOTS && AHEAD; ++dot) pin(next[dot]);
        wait_for_mmas<0>();
        pin(sums);
#pragma unroll
        for (int group = EARLY_GROUPS; group < GROUPS; ++group)
            ratios[group] = ratios_of(memory.stages[own], group);
#pragma unroll
        for (int group = 0; group < GROUPS; ++group) rescale(sums, group, ratios[group]);
        memory.emptied[own].arrive();
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) folded_wgmma(const Arguments a) {
    Shared& memory = *(Shared*)shared;
    const int tile = uniform_warp();
    if (threadIdx.x < STAGES) {
        memory.filled[threadIdx.x].init(1);
        memory.emptied[threadIdx.x].init(ROW_TILES * WARP);
    }
    __syncthreads();
    let_next_kernel_start();
    if (tile >= ROW_TILES) {
        give_up_registers<PRODUCER_REGISTERS>();
        if (threadIdx.x == WARPGROUPS * WARPGROUP) fill_stages(memory, a);
    } else {
        take_registers<CONSUMER_REGISTERS>();
        wait_for_previous_kernel();
        Turn turn;
#pragma unroll 1
        for (u32 index = blockIdx.x; index < Job::count(a); index += gridDim.x) {
            const Job job(a, index);
            const JobTerms terms(a, job, tile);
            Sums sums[1] = {};
            multiply(sums[0], memory, turn, terms, job.k_tiles, tile);
            store_job(sums, terms, memory.warpgroups[tile / 4], a, job, tile);
        }
    }
}
