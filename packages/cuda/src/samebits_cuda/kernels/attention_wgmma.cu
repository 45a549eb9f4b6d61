// paged_attention for many queries on Hopper, with heads of up to 128.
//
// A thread block stays for many jobs. One warpgroup copies tiles into a ring of stages, and each
// other takes 64 rows. The float steps cost more than the MMAs, and one warpgroup does them while
// the other waits for its MMAs.
#include "attention_tile.cuh"
#include "hopper.cuh"

constexpr int TEAMS = THREADS / WARPGROUP - 1, TEAM_ROWS = 4 * TILE_ROWS, LINE = 128;
constexpr int DOTS = ceil_div(HEAD, 32), COLUMNS = 64, VALUE_PARTS = ceil_div(HEAD, COLUMNS);
static_assert(HEAD <= LINE && TILE_KEYS == LINE);

// Lines of 128 bytes, as `swizzled_rows` describes them.
template <int COUNT> struct alignas(1024) Lines {
    u8 bytes[COUNT * LINE];

    DEVICE u8* at(u32 line, u32 chunk) { return bytes + line * LINE + (chunk ^ line % 8) * 16; }
    DEVICE u64 operand(int first_line, int dot) const {
        return swizzled_rows(chunk_of(bytes) + first_line * (LINE / 16) + 2 * dot);
    }
};

struct Stage {
    Lines<TILE_KEYS> keys[2];  // The high bytes and the low ones.
    Lines<VALUE_PARTS * COLUMNS> values;
    float steps[2][TILE_KEYS];  // dk and dv.
};

struct Shared {
    Stage stages[STAGES];
    Lines<TEAM_ROWS> q[TEAMS][2];
    Barrier filled[STAGES], emptied[STAGES];
};
extern __shared__ __align__(1024) u8 shared[];
static_assert(SHARED_BYTES >= sizeof(Shared));

// Every other round goes backwards, which evens out the work of a prompt's ever shorter jobs.
template <class Visit> DEVICE void each_job(const Arguments& a, Visit visit) {
    const u32 count = a.jobs * a.key_heads;
#pragma unroll 1
    for (u32 round = 0; round * gridDim.x < count; ++round) {
        const u32 number = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
        if (number >= count) break;
        const Rows rows(a, number, TEAMS * TEAM_ROWS);
        if (rows.job.sequence >= 0) visit(rows, rows.any_see(0, TEAMS * TEAM_ROWS - 1));
    }
}

// A lane gets columns 8j + 2t and 8j + 2t + 1 of a product. This is the column that gives it
// element `index` among OWN neighbours: four keys for the next product, or eight results to store.
template <int OWN> DEVICE u32 column_of(u32 index) {
    return index / (4 * OWN) * (4 * OWN) + index % OWN / 2 * 8 + index / OWN % 4 * 2 + index % 2;
}

DEVICE void fetch(Stage& stage, const Rows& rows, const TilePages& pages) {
    const u32 chunk = threadIdx.x % 8, line = threadIdx.x % WARPGROUP / 8;
#pragma unroll
    for (int run = 0; run < TILE_RUNS; ++run) {
        const KeyRun keys = pages.run(rows, run);
#pragma unroll
        for (int low = 0; low < 2 && chunk < HEAD / 16; ++low)
            keys.copy(stage.keys[low].at(column_of<4>(line), chunk) + run * PAGE_RUN * LINE,
                      keys.page.key(low, keys.slot + line) + 16 * chunk);
    }
    const KeyRun keys = pages.run(rows, chunk);
#pragma unroll
    for (int first = 0; first < HEAD; first += 16)
        keys.copy(stage.values.at(column_of<8>(first + line), chunk),
                  keys.page.value(first + line, keys.slot));
    const u32 of_values = line / 4, key = line % 4 * 4;
    if (of_values < 2)
        keys.copy_steps(&stage.steps[of_values][chunk * PAGE_RUN + key],
                        keys.page.dk(of_values * PAGE + keys.slot + key), NAN_F32);
    close_copy_group();
}

DEVICE void fill_stages(Shared& memory, const Arguments& a) {
    Turn turn;
    each_job(a, [&](const Rows& rows, Span seen) {
#pragma unroll 1
        for (int index = seen.first_tile(); index < seen.end_tile(); ++index, turn.advance()) {
            const TilePages pages(rows, index);
            memory.emptied[turn.stage].wait(turn.parity ^ 1);
            fetch(memory.stages[turn.stage], rows, pages);
            wait_for_copies<0>();
            show_stores_to_mmas();
            memory.filled[turn.stage].arrive();
        }
    });
}

DEVICE void stage_queries(Lines<TEAM_ROWS> (&lines)[2], const Queries& q, int team) {
    const u32 g = threadIdx.x % WARPGROUP / WARP * TILE_ROWS + threadIdx.x % WARP / 4;
    named_barrier<WARPGROUP>(1 + team);
#pragma unroll
    for (int turn = 0; turn < 4 * HEAD_RUNS; ++turn) {
        const int run = turn / 4, half = turn / 2 % 2;
        const auto* words = (turn % 2 ? q.low : q.high) + 2 * run;
        *(Chunk<16>*)lines[turn % 2].at(g + 8 * half, 4 * run + threadIdx.x % 4) = {
            words[0][half], words[0][2 + half], words[1][half], words[1][2 + half]};
    }
    show_stores_to_mmas();
    named_barrier<WARPGROUP>(1 + team);
}

// Past the head's end, q is zeros, and so the keys may be anything.
DEVICE void score(Tile<4>& tile, const Stage& stage, const Lines<TEAM_ROWS> (&q)[2],
                  const float (&dq)[2]) {
    int main[2][COLUMNS / 2], cross[2][COLUMNS / 2];
    open_mma_group();
#pragma unroll
    for (int part = 0; part < 2; ++part) {
#pragma unroll
        for (int dot = 0; dot < DOTS; ++dot) {
            const u64 kh = stage.keys[0].operand(part * COLUMNS, dot), qh = q[0].operand(0, dot);
            start_mma(cross[part], qh, stage.keys[1].operand(part * COLUMNS, dot), dot > 0);
            start_mma(main[part], qh, kh, dot > 0);
            start_mma(cross[part], q[1].operand(0, dot), kh, true);
        }
        close_mma_group();
    }
#pragma unroll
    for (int part = 0; part < 2; ++part) {
        part ? wait_for_mmas<0>() : wait_for_mmas<1>();
        pin(main[part]), pin(cross[part]);
#pragma unroll
        for (int i = 0; i < COLUMNS / 4; i += 4)
            tile.score(part * COLUMNS / 4 + i, main[part] + 2 * i, cross[part] + 2 * i,
                       stage.steps[0], dq);
    }
}

using Totals = float[2][VALUE_PARTS * COLUMNS / 4];

DEVICE void add_values(Totals& totals, Running (&running)[2], const TileTerms (&terms)[2],
                       Tile<4>& tile, const Stage& stage) {
#pragma unroll
    for (int part = 0; part < VALUE_PARTS; ++part) {
        int high[COLUMNS / 2], low[COLUMNS / 2];
#pragma unroll
        for (int dot = 0; dot < TILE_KEYS / 32; ++dot) pin(tile.high[dot]), pin(tile.low[dot]);
        open_mma_group();
#pragma unroll
        for (int dot = 0; dot < TILE_KEYS / 32; ++dot) {
            const u64 v = stage.values.operand(part * COLUMNS, dot);
            start_unsigned_mma(high, tile.high[dot], v, dot > 0);
            start_unsigned_mma(low, tile.low[dot], v, dot > 0);
        }
        close_mma_group();
        if (part == 0) {
            running[0].start_tile(terms[0]), running[1].start_tile(terms[1]);
            // After a few tiles, a row's largest score seldom changes.
            if (__any_sync(ALL_LANES, running[0].kept != 1.0f || running[1].kept != 1.0f)) {
#pragma unroll
                for (int i = 0; i < VALUE_PARTS * COLUMNS / 2; ++i)
                    totals[i % 2][i / 2] *= running[i % 2].kept;
            }
        }
        wait_for_mmas<0>();
        pin(high), pin(low);
#pragma unroll
        for (int i = 0; i < COLUMNS / 2; ++i) {
            float& total = totals[i / 2 % 2][part * COLUMNS / 4 + i / 4 * 2 + i % 2];
            total = add_exact_product(total, joined(high[i], low[i] + 128), running[i / 2 % 2].factor);
        }
    }
}

DEVICE void attend(Shared& memory, const Arguments& a, int warp) {
    const u32 warp_row = warp * TILE_ROWS, g = warp_row + threadIdx.x % WARP / 4;
    Turn turn;
    each_job(a, [&](const Rows& rows, Span seen) {
        const Queries q(a, rows, g);
        stage_queries(memory.q[warp / 4], q, warp / 4);
        const Span spans[2] = {rows.span(g), rows.span(g + 8)},
                   all_see = rows.all_see(warp_row, warp_row + TILE_ROWS - 1);
        Running running[2];
        Totals totals = {};
#pragma unroll 1
        for (int index = seen.first_tile(); index < seen.end_tile(); ++index, turn.advance()) {
            const Stage& stage = memory.stages[turn.stage];
            Tile<4> tile(index, all_see);
            TileTerms terms[2];
            memory.filled[turn.stage].wait(turn.parity);
            score(tile, stage, memory.q[warp / 4], q.dq);
            tile.weigh(terms, stage.steps[1], spans);
            add_values(totals, running, terms, tile, stage);
            memory.emptied[turn.stage].arrive();
        }
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            u8* out = rows.out(g + 8 * half);
#pragma unroll
            for (int i = 0; i < DOTS; ++i) {
                const int element = 32 * i + threadIdx.x % 4 * 8;
                if (g + 8 * half < rows.count() && element < HEAD)
                    running[half].store<8>(out + element * sizeof(X), totals[half] + 8 * i,
                                           q.dq[half], rows.job.is_padding(a));
            }
        }
    });
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) attention_wgmma(const Arguments a) {
    Shared& memory = *(Shared*)shared;
    // The shuffle tells the compiler that all lanes of a warp agree.
    const int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0);
    if (threadIdx.x < STAGES) {
        memory.filled[threadIdx.x].init(WARPGROUP);
        memory.emptied[threadIdx.x].init(TEAMS * WARPGROUP);
    }
    __syncthreads();
    let_next_kernel_start();
    wait_for_previous_kernel();
    if (warp >= 4 * TEAMS) {
        give_up_registers<56>();
        fill_stages(memory, a);
    } else {
        take_registers<224>();
        attend(memory, a, warp);
    }
}
