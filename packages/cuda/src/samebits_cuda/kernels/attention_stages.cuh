// How a thread block brings tiles of the cache into shared memory. A tile comes in three pieces:
// the two halves of its keys, and its values.
//
// A piece lies as fragments, in which each lane has the 16 bytes that it gives an MMA. An MMA does
// not care in which order its columns come, so lane 4g + t has elements 16t to 16t + 15 of each 64
// of a head, and likewise keys 16t to 16t + 15 of each 64. Those keys lie on one page.
#pragma once
#include "attention_terms.cuh"

constexpr int KEY_RUNS = TILE_KEYS / (4 * RUN);
constexpr int WARPS = THREADS / WARP, PIECES = KEY_RUNS + 1;
static_assert(KEY_RUNS == 2);

struct Stage {
    union {
        Chunk<RUN> keys[RUN / 2][HEAD_RUNS][2][WARP];  // [product][part of the head][high or low]
        Chunk<RUN> values[HEAD / 8][KEY_RUNS][WARP];
    };
    float steps[TILE_KEYS];  // The dk of these keys, or every dv.
};
extern __shared__ __align__(16) u8 shared[];
static_assert(SHARED_BYTES >= STAGES * sizeof(Stage));

struct Ring {
    const Rows& rows;
    int end_tile, current = 0;

    // The `ahead`-th piece from the start of a tile.
    DEVICE void fetch(Stage& stage, int tile, int ahead) const {
        const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, g = lane / 4, t = lane % 4,
                  piece = ahead % PIECES;
        tile += ahead / PIECES;
        const auto run_of = [&](int run, int quarter) {
            return KeyRun(rows, tile * TILE_KEYS + (4 * run + quarter) * RUN);
        };
        if (tile < end_tile && piece < KEY_RUNS) {
            // Column 2t + i of the j-th product must be key 2j + i of lane t's run.
            const KeyRun keys = run_of(piece, g / 2);
#pragma unroll
            for (int turn = 0; turn < RUN / WARPS * HEAD_RUNS; ++turn) {
                const int j = turn / (2 * HEAD_RUNS) * WARPS + warp, part = turn / 2 % HEAD_RUNS,
                          column = (4 * part + t) * RUN;
                if (column < HEAD)
                    keys.copy(&stage.keys[j][part][turn % 2][lane],
                              keys.page.key(turn % 2, keys.slot + 2 * j + g % 2) + column);
            }
            if (warp == 0 && g % 2 == 0)
                keys.copy_steps(stage.steps + (4 * piece + g / 2) * RUN + 4 * t,
                                keys.page.dk(keys.slot + 4 * t), 0);
        }
#pragma unroll
        for (int run = 0; run < KEY_RUNS && tile < end_tile && piece == KEY_RUNS; ++run) {
            const KeyRun keys = run_of(run, t);
#pragma unroll
            for (int first = 0; first < HEAD / 8; first += WARPS) {
                const int j = first + warp;
                if (j < HEAD / 8)
                    keys.copy(&stage.values[j][run][lane], keys.page.value(8 * j + g, keys.slot));
            }
            if (warp == 0 && g < 4)
                keys.copy_steps(stage.steps + (4 * run + t) * RUN + 4 * g,
                                keys.page.dv(keys.slot + 4 * g), NAN_F32);
        }
        close_copy_group();
    }

    DEVICE void start(int tile) const {
#pragma unroll
        for (int ahead = 0; ahead < STAGES; ++ahead) fetch(((Stage*)shared)[ahead], tile, ahead);
    }

    // Shows `use` the next piece, and then asks for a later one in its place.
    template <class Use> DEVICE void take(int tile, int piece, Use use) {
        Stage& stage = ((Stage*)shared)[current];
        wait_for_copies<STAGES - 1>();
        __syncthreads();
        use(stage);
        __syncthreads();
        fetch(stage, tile, piece + STAGES);
        current = current + 1 == STAGES ? 0 : current + 1;
    }
};
