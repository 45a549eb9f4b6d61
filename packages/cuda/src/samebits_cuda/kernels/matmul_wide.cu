// matmul, for many tokens on Hopper (spec/operations/matmul.yaml).
//
// A thread block stays for many jobs, each of ROWS weight rows by TOKENS tokens. One thread fills
// the ring of stages. Each of WARPGROUPS others takes 64 rows: it unpacks their codes in registers,
// has the tensor cores multiply a term, and scales it. Scaling takes about as long as multiplying,
// so the warpgroups fall into turns, and one's floats overlap another's MMAs.
//
// Every product and sum of floats here is a step of the spec. None may be fused or reordered.
#include "stages.cuh"
#include "unpacking.cuh"

static_assert(THREADS == (WARPGROUPS + 1) * WARPGROUP && UNIT_ELEMS % PANEL_ELEMS == 0);

// A thread's sums: [8 tokens][row half][token 2t or 2t + 1].
constexpr int SUMS = TOKENS / 2, PANEL_DOTS = PANEL_ELEMS / 32;
constexpr int TERM_DOTS = WHOLE_ROW ? PANEL_DOTS : X_BLOCK_ELEMS / 32;
constexpr int PARTS = TERMS_PER_BLOCK;

// A warp's results for 16 tokens, on their way to being stored by rows. The padding avoids bank
// conflicts.
using Results = Total[16][TILE_ROWS + 4];

struct Shared {
    Ring ring;
    // The running totals are touched once a slice, so they leave the registers to the terms.
    alignas(16) float totals[WHOLE_ROW ? 1 : SUMS / 4][WHOLE_ROW ? 1 : WARPGROUPS * WARPGROUP][4];
    alignas(16) Results results[ROW_TILES];
};
extern __shared__ __align__(1024) u8 shared[];
static_assert(SHARED_BYTES >= sizeof(Shared));

// The tile of rows that this warp has. The shuffle tells the compiler that all its lanes agree.
DEVICE int own_tile() { return __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0); }

// The left operands of the dots from `first` on.
DEVICE void unpack_term(WeightOctets (&octets)[TERM_DOTS], const u8* stage, int tile, int first) {
#pragma unroll
    for (int i = 0; i < TERM_DOTS; ++i) {
        const int dot = first + i;
        const u8* slab = stage + CODES_AT + (dot / 2 * ROW_TILES + tile) * TILE_SLAB_BYTES;
        const u32 zero_points[2] = {
            staged_value<ZeroPoint>(stage + ZERO_POINT_AT, tile, 32 * first, 0) & LARGEST_CODE,
            staged_value<ZeroPoint>(stage + ZERO_POINT_AT, tile, 32 * first, 1) & LARGEST_CODE};
        SlabCodes(slab).unpack(octets[i], dot % 2, zero_points);
        pin(octets[i]);
    }
}

DEVICE void start_term(int (&dots)[SUMS], const WeightOctets (&octets)[TERM_DOTS], const u8* stage,
                       int first, bool adds) {
    pin(dots);
    open_mma_group();
#pragma unroll
    for (int i = 0; i < TERM_DOTS; ++i)
        start_mma(dots, octets[i], swizzled_rows(stage) + 2 * (first + i), adds || i > 0);
    close_mma_group();
}

// matmul.term and matmul.minimum, for each term of a stage in order.
DEVICE void add_stage(float (&sums)[SUMS], int (&dots)[SUMS], const Arguments& a, const u8* stage,
                      int tile, i64 row, u32 stage_column) {
#pragma unroll
    for (int turn = 0; turn < PANEL_TERMS * PARTS; ++turn) {
        const int term = turn / PARTS, part = turn % PARTS, column = turn * (X_BLOCK_ELEMS / PARTS);
        WeightOctets octets[TERM_DOTS];
        unpack_term(octets, stage, tile, term * TERM_DOTS);
        if constexpr (PARTS > 1) keep_part(octets[0], part), pin(octets[0]);
        start_term(dots, octets, stage, term * TERM_DOTS, false);

        float dw[2], mw[2];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const u32 scale = staged_value<Scale>(stage + SCALE_AT, tile, column, half);
            dw[half] =
                weight_factor(block_scale(a, scale, row + half * HALF_TILE, stage_column + column),
                              staged_value<SubScale>(stage + SUB_SCALE_AT, tile, column, half));
            mw[half] = weight_minimum(
                staged_value<Minimum>(stage + MINIMUM_AT, tile, column, half),
                staged_value<SubMinimum>(stage + SUB_MINIMUM_AT, tile, column, half));
        }
        const auto* factors =
            (const Chunk<16>*)(stage + term * TOKENS * sizeof(float)) + threadIdx.x % 4;
        wait_for_mmas<0>();
        pin(dots);
#pragma unroll
        for (int group = 0; group < TOKENS / 16; ++group) {
            const auto dx = factors[DX_AT / 16 + 4 * group];
            const auto x_sum = Minimum::present ? factors[SUMS_AT / 16 + 4 * group] : dx;
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                const int half = i / 2 % 2, token = i / 4 * 2 + i % 2;
                float value =
                    float(dots[8 * group + i]) * (dw[half] * __uint_as_float(dx.word[token]));
                if constexpr (Minimum::present)
                    value -= mw[half] * __uint_as_float(x_sum.word[token]);
                sums[8 * group + i] += value;
            }
        }
    }
}

DEVICE void release(Ring& ring, u32 stage) {
    __syncwarp();
    if (threadIdx.x % WARP == 0) ring.emptied[stage].arrive();
}

// matmul.order. A slice that is empty would add +0, which changes nothing.
DEVICE void multiply(float (&sums)[SUMS], Shared& memory, Turn& turn, const Arguments& a, int tile,
                     i64 row) {
    int dots[SUMS];
    bool has_total = false;
#pragma unroll 1
    for (int slice = 0; slice < SLICES; ++slice) {
        const u32 start = slice_start(slice, a.k), end = slice_start(slice + 1, a.k);
        if (start == end) continue;
#pragma unroll
        for (int i = 0; i < SUMS; ++i) sums[i] = 0.0f;
#pragma unroll 1
        for (u32 column = start; column < end; column += PANEL_ELEMS, turn.advance()) {
            memory.ring.filled[turn.stage].wait(turn.parity);
            add_stage(sums, dots, a, memory.ring.stages[turn.stage], tile, row, column);
            release(memory.ring, turn.stage);
        }
        const auto total = [&](int i) -> float4& {
            return *(float4*)memory.totals[i / 4][threadIdx.x];
        };
        if (has_total) {
#pragma unroll
            for (int i = 0; i < SUMS; i += 4) {
                const float4 before = total(i);
                sums[i] += before.x, sums[i + 1] += before.y, sums[i + 2] += before.z,
                    sums[i + 3] += before.w;
            }
        }
#pragma unroll
        for (int i = 0; i < SUMS; i += 4)
            total(i) = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
        has_total = true;
    }
}

// matmul.whole_row. The one integer sum goes on.
DEVICE void multiply(int (&sums)[SUMS], Shared& memory, Turn& turn, const Arguments& a, int tile,
                     i64) {
#pragma unroll 1
    for (u32 column = 0; column < a.k; column += PANEL_ELEMS, turn.advance()) {
        memory.ring.filled[turn.stage].wait(turn.parity);
        WeightOctets octets[TERM_DOTS];
        unpack_term(octets, memory.ring.stages[turn.stage], tile, 0);
        start_term(sums, octets, memory.ring.stages[turn.stage], 0, column > 0);
        wait_for_mmas<0>();
        pin(sums);
        release(memory.ring, turn.stage);
    }
}

// A lane stores 8 neighbouring rows of one token at a time.
DEVICE void store_tile(const Total (&sums)[SUMS], Results& results, const Arguments& a,
                       i64 first_token, i64 first_row) {
    const int lane = threadIdx.x % WARP, own_row = lane % 2 * HALF_TILE;
    const int valid = valid_items(first_row + own_row, a.n, HALF_TILE);
    RowTerms rows[HALF_TILE];
#pragma unroll
    for (int r = 0; r < HALF_TILE; ++r)
        rows[r] = row_terms(a, smaller(first_row + own_row + r, a.n - 1));
    u8* out = a.out + ((first_token + lane / 2) * a.n + first_row + own_row) * sizeof(Out);
#pragma unroll
    for (int group = 0; group < TOKENS / 16; ++group, out += 16 * a.n * sizeof(Out)) {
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
        store_chunk(out, narrow_all<Out, HALF_TILE>(values), valid * sizeof(Out));
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) matmul_wide(const Arguments a) {
    Shared& memory = *(Shared*)shared;
    const int tile = own_tile();
    if (threadIdx.x < STAGES) {
        memory.ring.filled[threadIdx.x].init(1);
        memory.ring.emptied[threadIdx.x].init(ROW_TILES);
    }
    __syncthreads();
    let_next_kernel_start();
    if (tile >= ROW_TILES) {
        give_up_registers<FILLING_REGISTERS>();
        if (threadIdx.x == WARPGROUPS * WARPGROUP) fill_stages(memory.ring, a);
    } else {
        take_registers<WORKING_REGISTERS>();
        wait_for_previous_kernel();
        Turn turn;
#pragma unroll 1
        for (u32 index = blockIdx.x; index < job_count(a); index += gridDim.x) {
            const Job job = job_at(a, index);
            const i64 first_row = i64(job.first_tile + tile) * TILE_ROWS;
            Total sums[SUMS];
            multiply(sums, memory, turn, a, tile, first_row + threadIdx.x % WARP / 4);
            store_tile(sums, memory.results[tile], a, i64(job.token_tile) * TOKENS, first_row);
        }
    }
}
