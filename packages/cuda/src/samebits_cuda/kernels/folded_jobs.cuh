// What the folded matmul's prefill kernels share. A job is ROW_TILES tiles of rows, by one x
// tile of TOKENS slots, over one split of K. A stage of shared memory has one K tile of both.
#pragma once
#include "folded_result.cuh"
#include "folded_tile.cuh"
#include "folded_x_tiles.cuh"

constexpr u32 GROUP_M = EXPANDED ? 16 : 8;
// The swizzle of an x tile starts at a multiple of 1024.
constexpr int STAGE_BYTES = ceil_div(X_TILE_BYTES + ROW_TILES * TILE_BYTES, 1024) * 1024;

struct Job {
    u32 x_tile, first_tile, tiles, split, expert, first_k_tile, k_tiles;

    DEVICE static u32 x_tiles(const Arguments& a) {
        return GROUPED ? a.experts[0] : ceil_div(a.m, TOKENS);
    }
    // An expanded weight has whole groups of lines.
    DEVICE static u32 row_tiles(const Arguments& a) {
        return a.row_tiles() + (EXPANDED ? a.row_tiles() % 2 : 0);
    }
    DEVICE static u32 row_groups(const Arguments& a) { return ceil_div(row_tiles(a), ROW_TILES); }
    DEVICE static u32 splits(const Arguments& a) {
        return SPLIT ? ceil_div(u32(a.k_tiles), a.split_k_tiles) : 1;
    }
    DEVICE static u32 count(const Arguments& a) { return x_tiles(a) * row_groups(a) * splits(a); }

    // Jobs that run at the same time share a group of GROUP_M x tiles, which stays in L2.
    DEVICE Job(const Arguments& a, u32 index) {
        split = index % splits(a), index /= splits(a);
        const u32 group = index / (GROUP_M * row_groups(a)) * GROUP_M,
                  in_group = index - group * row_groups(a);
        const u32 group_tiles = smaller(x_tiles(a) - group, u32(GROUP_M));
        x_tile = group + in_group % group_tiles, first_tile = in_group / group_tiles * ROW_TILES;
        tiles = smaller(row_tiles(a) - first_tile, u32(ROW_TILES));
        expert = GROUPED ? a.experts[1 + x_tile] : 0;
        first_k_tile = split * a.split_k_tiles;
        k_tiles = smaller(u32(a.k_tiles) - first_k_tile, u32(a.split_k_tiles));
        if (GROUPED && expert == a.expert_count) k_tiles = 0;
    }

    DEVICE const u8* x(const Arguments& a, u32 step) const {
        return a.codes + (x_tile * a.k_tiles + first_k_tile + step) * X_TILE_BYTES;
    }
    // Tiles past N are not fetched, and their results are not stored.
    DEVICE const u8* weights(const Arguments& a, u32 step) const {
        return a.tile(expert, first_k_tile + step, first_tile);
    }
    DEVICE i64 first_row(int tile) const { return i64(first_tile + tile) * TILE_ROWS; }
};

// The whole thread block copies `bytes`, which are at most MOST.
template <int MOST> DEVICE void start_copies(u8* to, const u8* from, u32 bytes) {
#pragma unroll
    for (int first = 0; first < MOST; first += 16 * THREADS) {
        const u32 at = first + 16 * threadIdx.x;
        if (at < bytes) start_copy(to + at, from + at);
    }
}
