// paged_attention for many queries, on any GPU. A thread block takes one job, with 16 rows for
// each warp, and adds their tiles as it goes.
#include "attention_stages.cuh"
#include "attention_tile.cuh"

// Past the head's end, q is zeros, and so the keys may be anything.
DEVICE void score(Tile<RUN>& tile, const Stage& stage, int run, const Queries& q) {
#pragma unroll
    for (int i = 0; i < RUN; i += 4) {
        int main[2][4] = {}, cross[2][4] = {};
#pragma unroll
        for (int turn = 0; turn < 2 * HEAD_RUNS; ++turn) {
            const int j = turn / HEAD_RUNS, part = turn % HEAD_RUNS;
            const auto kh = stage.keys[i / 2 + j][part][0][threadIdx.x % WARP],
                       kl = stage.keys[i / 2 + j][part][1][threadIdx.x % WARP];
#pragma unroll
            for (int dot = 0; dot < 2; ++dot) {
                multiply<i8, i8>(cross[j], q.high[2 * part + dot], kl, dot);
                multiply<i8, i8>(main[j], q.high[2 * part + dot], kh, dot);
                multiply<i8, i8>(cross[j], q.low[2 * part + dot], kh, dot);
            }
        }
#pragma unroll
        for (int j = 0; j < 8; ++j) main[j / 4][j % 4] += cross[j / 4][j % 4] >> 8;
        tile.score(run * RUN + i, main[0], stage.steps, q.dq);
    }
}

// A lane has elements 8j + 2t and 8j + 2t + 1 of either row.
DEVICE void add_values(float (&totals)[2][HEAD / 4], const Running (&running)[2],
                       const Tile<RUN>& tile, const Stage& stage) {
#pragma unroll
    for (int j = 0; j < HEAD / 8; ++j) {
        int high[4] = {}, low[4] = {128, 128, 128, 128};
#pragma unroll
        for (int run = 0; run < KEY_RUNS; ++run) {
            const auto v = stage.values[j][run][threadIdx.x % WARP];
#pragma unroll
            for (int dot = 0; dot < 2; ++dot) {
                multiply<u8, i8>(high, tile.high[2 * run + dot], v, dot);
                multiply<u8, i8>(low, tile.low[2 * run + dot], v, dot);
            }
        }
#pragma unroll
        for (int i = 0; i < 4; ++i)
            running[i / 2].add(totals[i / 2][2 * j + i % 2], joined(high[i], low[i]));
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) attention_mma(const Arguments a) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    const Rows rows(a, blockIdx.x, WARPS * TILE_ROWS);
    if (rows.job.sequence < 0) return;
    const u32 warp_row = threadIdx.x / WARP * TILE_ROWS, g = warp_row + threadIdx.x % WARP / 4;
    const Span spans[2] = {rows.span(g), rows.span(g + 8)},
               all_see = rows.all_see(warp_row, warp_row + TILE_ROWS - 1),
               any_see = rows.any_see(0, WARPS * TILE_ROWS - 1);
    Ring ring = {rows, any_see.end_tile()};
    ring.start(any_see.first_tile());
    const Queries q(a, rows, g);

    Running running[2];
    float totals[2][HEAD / 4] = {};
#pragma unroll 1
    for (int index = any_see.first_tile(); index < ring.end_tile; ++index) {
        Tile<RUN> tile = {index * TILE_KEYS, !all_see.has_tile(index)};
#pragma unroll
        for (int run = 0; run < KEY_RUNS; ++run)
            ring.take(index, run, [&](const Stage& stage) { score(tile, stage, run, q); });
        ring.take(index, KEY_RUNS, [&](const Stage& stage) {
            TileTerms terms[2];
            tile.weigh(terms, stage.steps, q.dq, spans);
            running[0].start_tile(terms[0]), running[1].start_tile(terms[1]);
            add_values(totals, running, tile, stage);
        });
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const float scale = running[half].scale(a, rows.job);
        u8* out = rows.out(g + 8 * half) + threadIdx.x % 4 * 2 * sizeof(X);
#pragma unroll
        for (int j = 0; j < HEAD / 8 && g + 8 * half < rows.count(); ++j)
            store_results<2>(out + 8 * j * sizeof(X), totals[half] + 2 * j, scale);
    }
}
