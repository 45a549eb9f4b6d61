// matmul, for many tokens on Hopper (spec/operations/matmul.yaml).
//
// A thread block stays for many jobs, each of ROWS weight rows by TOKENS tokens. One thread fills
// the ring of stages (stages.cuh), and each of WARPGROUPS warpgroups multiplies 64 rows
// (prefill_terms.cuh).
#include "prefill_terms.cuh"

static_assert(THREADS == (WARPGROUPS + 1) * WARPGROUP && UNIT_ELEMS % X_TILE_ELEMS == 0);

// A warp's results for 16 tokens, on their way to being stored by rows. The padding avoids bank
// conflicts.
using Results = Total[16][TILE_ROWS + 4];

struct Shared {
    Ring ring;
    alignas(16) Results results[ROW_TILES];
};
extern __shared__ __align__(1024) u8 shared[];
static_assert(SHARED_BYTES >= sizeof(Shared));

// A lane stores 8 neighbouring rows of one token at a time.
DEVICE void store_tile(const Total (&sums)[SUMS], Results& results, const Arguments& a,
                       i64 first_token, i64 first_row, int slice) {
    const int lane = threadIdx.x % WARP, own_row = lane % 2 * HALF_TILE;
    const int valid = valid_items(first_row + own_row, a.n, HALF_TILE);
    RowTerms rows[HALF_TILE];
#pragma unroll
    for (int r = 0; r < HALF_TILE; ++r)
        rows[r] = row_terms(a, smaller(first_row + own_row + r, a.n - 1));
    u8* out = a.out + (result_row(a, first_token + lane / 2, slice) * a.n + first_row + own_row) *
                          sizeof(Out);
#pragma unroll
    for (int group = 0; group < TOKENS / 16;
         ++group, out += result_row(a, 16, 0) * a.n * sizeof(Out)) {
        __syncwarp();
#pragma unroll
        for (int i = 0; i < 8; ++i)
            results[i / 4 * 8 + lane % 4 * 2 + i % 2][i / 2 % 2 * HALF_TILE + lane / 4] =
                sums[8 * group + i];
        __syncwarp();
        const i64 token = first_token + 16 * group + lane / 2;
        if (token >= a.m) continue;
        const auto totals = *(const Chunk<HALF_TILE * sizeof(Total)>*)&results[lane / 2][own_row];
        const float of_token = token_term(a, token);
        float values[HALF_TILE];
#pragma unroll
        for (int r = 0; r < HALF_TILE; ++r)
            values[r] = result_of(((const Total*)totals.word)[r], of_token, rows[r]);
        store_chunk(out, downcast_all<Out, HALF_TILE>(values), valid * sizeof(Out));
    }
}

// A template, so that only the branch that is taken has to compile.
template <class T>
DEVICE void do_job(Shared& memory, Turn& turn, const Arguments& a, int tile, i64 first_token,
                   i64 first_row) {
    const i64 row = first_row + threadIdx.x % WARP / 4;
    if constexpr (UNADDED) {
#pragma unroll 1
        for (u32 slice = 0, column = 0; slice < a.slices; ++slice) {
            const u32 end = slice_start(a, slice + 1);
            T sums[SUMS] = {};
            if (column < end) add_slice(sums, memory.ring, turn, a, tile, row, column, end);
            store_tile(sums, memory.results[tile], a, first_token, first_row, slice);
        }
    } else {
        T sums[SUMS];
        multiply(sums, memory.ring, turn, a, tile, row);
        store_tile(sums, memory.results[tile], a, first_token, first_row, 0);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) matmul_prefill(const Arguments a) {
    Shared& memory = *(Shared*)shared;
    const int tile = uniform_warp();
    if (threadIdx.x < STAGES) {
        memory.ring.filled[threadIdx.x].init(1);
        memory.ring.emptied[threadIdx.x].init(ROW_TILES * WARP);
    }
    __syncthreads();
    let_next_kernel_start();
    if (tile >= ROW_TILES) {
        give_up_registers<PRODUCER_REGISTERS>();
        if (threadIdx.x == WARPGROUPS * WARPGROUP) fill_stages(memory.ring, a);
    } else {
        take_registers<CONSUMER_REGISTERS>();
        wait_for_previous_kernel();
        Turn turn;
#pragma unroll 1
        for (u32 index = blockIdx.x; index < job_count(a); index += gridDim.x) {
            const Job job = job_at(a, index);
            const i64 first_row = i64(job.first_tile + tile) * TILE_ROWS;
            do_job<Total>(memory, turn, a, tile, i64(job.token_tile) * TOKENS, first_row);
        }
    }
}
