// What the folded matmul's two prefill kernels share. A job is ROW_TILES tiles of rows, by one x
// tile of TOKENS slots, over one split of K. A stage of shared memory has one K tile of both.
#pragma once
#include "folded_result.cuh"
#include "folded_tile.cuh"
#include "folded_x_tiles.cuh"

constexpr u32 GROUP_M = 8;
// The swizzle of an x tile starts at a multiple of 1024.
constexpr int STAGE_BYTES = ceil_div(X_TILE_BYTES + ROW_TILES * TILE_BYTES, 1024) * 1024;
// A thread's sums for one tile of rows: [8 slots][row half][slot 2t or 2t + 1].
using Sums = int[TOKENS / 2];

struct Job {
    u32 x_tile, first_tile, tiles, split, expert, first_k_tile, k_tiles;

    DEVICE static u32 x_tiles(const Arguments& a) {
        return GROUPED ? a.experts[0] : ceil_div(a.m, TOKENS);
    }
    DEVICE static u32 row_groups(const Arguments& a) { return ceil_div(a.row_tiles(), ROW_TILES); }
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
        tiles = smaller(a.row_tiles() - first_tile, u32(ROW_TILES));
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

// A tile of expand_tiles.cu.
DEVICE void load_expanded(FoldedCodes& codes, const u8* tile) {
#pragma unroll
    for (int i = 0; i < 4 * DOTS; ++i)
        codes[i / 4][i % 4] =
            Chunk<16>(((const Chunk<16>*)tile)[i / 4 * WARP + threadIdx.x % WARP]).word[i % 4];
}

// The lane's, for a group of 16 slots.
DEVICE Chunk<16> ratios_of(const u8* stage, int group) {
    return ((const Chunk<16>*)(stage + RATIOS_START))[4 * group + threadIdx.x % 4];
}

// Once a block is added: a group's sums, from units of its multiplier to those of the next.
DEVICE void rescale(Sums& sums, int group, const Chunk<16>& ratios) {
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[8 * group + i] *= ratios.word[i / 4 * 2 + i % 2];
}
