// paged_attention for many queries on Hopper, with heads of up to 128.
//
// A thread block takes one job. One warpgroup copies tiles into a ring of stages, and each other
// takes 64 rows. The float steps cost more than the MMAs, so what counts is how many warps a
// scheduler can choose from. To leave registers for those, the products of low bytes are shifted in
// place, and those of high bytes are then added to them.
#include "attention_tile.cuh"
#include "hopper.cuh"

constexpr int WARPGROUPS = THREADS / WARPGROUP - 1, WARPGROUP_ROWS = 4 * TILE_ROWS, LINE = 128;
constexpr int DOTS = ceil_div(HEAD, 32), COLUMNS = 64, VALUE_PARTS = ceil_div(HEAD, COLUMNS);
static_assert(WARPGROUPS == 3 && STAGES == 3 && HEAD <= LINE && TILE_KEYS == LINE);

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
    Lines<WARPGROUP_ROWS> q[WARPGROUPS][2];
    Barrier filled[STAGES], emptied[STAGES];
};
extern __shared__ __align__(1024) u8 shared[];
static_assert(SHARED_BYTES >= sizeof(Shared));

// A lane gets columns 8j + 2t and 8j + 2t + 1 of a product. This is the column that gives it
// element `index` among OWN neighbours: four keys for the next product, or eight results to store.
template <int OWN> DEVICE u32 column_of(u32 index) {
    return index % OWN / 2 * 8 + index / OWN * 2 + index % 2;
}

DEVICE void fetch(Stage& stage, const Rows& rows, const TilePages& pages) {
    // Hidden from the compiler, which would keep every address from tile to tile, and spill them.
    u32 thread[1] = {threadIdx.x % WARPGROUP};
    pin(thread);
    const u32 chunk = thread[0] % 8, line = thread[0] / 8 % 16;
#pragma unroll
    for (int run = 0; run < TILE_RUNS; ++run) {
        const KeyRun keys = pages.run(rows, run);
#pragma unroll
        for (int low = 0; low < 2 && chunk < HEAD / 16; ++low)
            keys.copy(stage.keys[low].at(column_of<4>(line), chunk) + run * PAGE_RUN * LINE,
                      keys.page.key(low, keys.slot) + line * HEAD + 16 * chunk);
    }
    const KeyRun keys = pages.run(rows, chunk);
#pragma unroll
    for (int first = 0; first < HEAD; first += 16)
        keys.copy(stage.values.at(column_of<8>(first % 32 + line), chunk) + first / 32 * 32 * LINE,
                  keys.page.value(line, keys.slot) + first * PAGE);
    const u32 of_values = line / 4, key = line % 4 * 4;
    if (of_values < 2)
        keys.copy_steps(&stage.steps[of_values][chunk * PAGE_RUN + key],
                        keys.page.dk(of_values * PAGE + keys.slot + key), NAN_F32);
    close_copy_group();
}

DEVICE void fill_stages(Shared& memory, const Rows& rows, Span seen) {
    Turn turn;
#pragma unroll 1
    for (int index = seen.first_tile(); index < seen.end_tile(); ++index, turn.advance()) {
        const TilePages pages(rows, index);
        memory.emptied[turn.stage].wait(turn.parity ^ 1);
        fetch(memory.stages[turn.stage], rows, pages);
        wait_for_copies<0>();
        show_stores_to_mmas();
        memory.filled[turn.stage].arrive();
    }
}

DEVICE void stage_queries(Lines<WARPGROUP_ROWS> (&lines)[2], const Queries& q, u32 g) {
#pragma unroll
    for (int turn = 0; turn < 4 * HEAD_RUNS; ++turn) {
        const int run = turn / 4, half = turn / 2 % 2;
        const auto* words = (turn % 2 ? q.low : q.high) + 2 * run;
        *(Chunk<16>*)lines[turn % 2].at(g % WARPGROUP_ROWS + 8 * half,
                                        4 * run + threadIdx.x % 4) = {
            words[0][half], words[0][2 + half], words[1][half], words[1][2 + half]};
    }
    show_stores_to_mmas();
    named_barrier<WARPGROUP>(1 + g / WARPGROUP_ROWS);
}

template <int COUNT, class Start> DEVICE void run_mmas(int (&sums)[COUNT], Start start) {
    open_mma_group();
    start();
    close_mma_group();
    wait_for_mmas<0>();
    pin(sums);
}

// Past the head's end, q is zeros, and so the keys may be anything.
DEVICE void score(Tile<4>& tile, const Stage& stage, const Lines<WARPGROUP_ROWS> (&q)[2],
                  const float (&dq)[2]) {
    int sums[TILE_KEYS / 2];
    const auto multiply = [&](int of_q, int of_keys, bool adds) {
#pragma unroll
        for (int dot = 0; dot < DOTS; ++dot)
            start_mma(sums, q[of_q].operand(0, dot), stage.keys[of_keys].operand(0, dot),
                      adds || dot > 0);
    };
    run_mmas(sums, [&] { multiply(0, 1, false), multiply(1, 0, true); });
#pragma unroll
    for (int i = 0; i < TILE_KEYS / 2; ++i) sums[i] >>= 8;
    pin(sums);
    run_mmas(sums, [&] { multiply(0, 0, true); });
#pragma unroll
    for (int i = 0; i < TILE_KEYS / 4; i += 4) tile.score(i, sums + 2 * i, stage.steps[0], dq);
}

using Totals = float[2][VALUE_PARTS * COLUMNS / 4];

DEVICE void add_values(Totals& totals, const Running (&running)[2], Tile<4>& tile,
                       const Stage& stage) {
    // After a few tiles, a row's largest score seldom changes.
    if (__any_sync(ALL_LANES, running[0].kept != 1.0f || running[1].kept != 1.0f)) {
#pragma unroll
        for (int i = 0; i < VALUE_PARTS * COLUMNS / 2; ++i)
            totals[i % 2][i / 2] *= running[i % 2].kept;
    }
#pragma unroll
    for (int dot = 0; dot < TILE_KEYS / 32; ++dot) pin(tile.high[dot]), pin(tile.low[dot]);
#pragma unroll
    for (int part = 0; part < VALUE_PARTS; ++part) {
        int sums[COLUMNS / 2];
        const auto multiply = [&](const u32(&weights)[TILE_KEYS / 32][4], bool adds) {
#pragma unroll
            for (int dot = 0; dot < TILE_KEYS / 32; ++dot)
                start_unsigned_mma(sums, weights[dot], stage.values.operand(part * COLUMNS, dot),
                                   adds || dot > 0);
        };
        run_mmas(sums, [&] { multiply(tile.low, false); });
#pragma unroll
        for (int i = 0; i < COLUMNS / 2; ++i) sums[i] = (sums[i] + 128) >> 8;
        pin(sums);
        run_mmas(sums, [&] { multiply(tile.high, true); });
#pragma unroll
        for (int i = 0; i < COLUMNS / 2; ++i) {
            float& total = totals[i / 2 % 2][part * COLUMNS / 4 + i / 4 * 2 + i % 2];
            total = add_exact_product(total, float(sums[i]), running[i / 2 % 2].factor);
        }
    }
}

DEVICE void attend(Shared& memory, const Rows& rows, Span seen, int warp) {
    const u32 warpgroup = warp / 4, last_row = (warpgroup + 1) * WARPGROUP_ROWS - 1,
              g = warp * TILE_ROWS + threadIdx.x % WARP / 4;
    const Queries q(rows.a, rows, g);
    stage_queries(memory.q[warpgroup], q, g);
    const Span spans[2] = {rows.span(g), rows.span(g + 8)},
               all_see = rows.all_see(warpgroup * WARPGROUP_ROWS, last_row);
    // Later warpgroups may need more tiles, but too few to need this one's stages again.
    const int end = rows.any_see(0, last_row).end_tile();
    Running running[2];
    Totals totals = {};
    Turn turn;
    int index = seen.first_tile();
    const auto add_tile = [&](bool masked) {
        const Stage& stage = memory.stages[turn.stage];
        Tile<4> tile = {index++ * TILE_KEYS, masked};
        TileTerms terms[2];
        memory.filled[turn.stage].wait(turn.parity);
        score(tile, stage, memory.q[warpgroup], q.dq);
        tile.weigh(terms, stage.steps[1], q.dq, spans);
        running[0].start_tile(terms[0]), running[1].start_tile(terms[1]);
        add_values(totals, running, tile, stage);
        memory.emptied[turn.stage].arrive();
        turn.advance();
    };
    // In a loop of their own, whole tiles have no branch in their way, and spill no register.
#pragma unroll 1
    while (index < end) {
#pragma unroll 1
        while (index < end - 1 && all_see.has_tile(index)) add_tile(false);
        add_tile(true);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const float scale = running[half].scale(rows.a, rows.job);
        u8* out = rows.out(g + 8 * half);
#pragma unroll
        for (int i = 0; i < DOTS; ++i) {
            const int element = 32 * i + threadIdx.x % 4 * 8;
            if (g + 8 * half < rows.count() && element < HEAD)
                store_results<8>(out + element * sizeof(X), totals[half] + 8 * i, scale);
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) attention_wgmma(const Arguments a) {
    Shared& memory = *(Shared*)shared;
    const int warp = uniform_warp();
    if (threadIdx.x < STAGES) {
        memory.filled[threadIdx.x].init(WARPGROUP);
        memory.emptied[threadIdx.x].init(WARPGROUPS * WARPGROUP);
    }
    __syncthreads();
    let_next_kernel_start();
    wait_for_previous_kernel();
    const Rows rows(a, blockIdx.x, WARPGROUPS * WARPGROUP_ROWS);
    if (rows.job.sequence < 0) return;
    const Span seen = rows.any_see(0, WARPGROUPS * WARPGROUP_ROWS - 1);
    if (warp >= 4 * WARPGROUPS) {
        give_up_registers<32>();
        fill_stages(memory, rows, seen);
    } else {
        take_registers<160>();
        attend(memory, rows, seen, warp);
    }
}
