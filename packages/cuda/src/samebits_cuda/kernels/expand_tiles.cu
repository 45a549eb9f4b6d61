// Folds a whole weight once, for many tokens. A warp takes a tile.
#include "expanded_tiles.cuh"
#include "folded_result.cuh"
#include "folded_tile.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) expand_tiles(const Arguments a) {
    let_next_kernel_start();
    const i64 index = smaller(thread_index() / WARP, a.k_tiles * a.row_tiles() - 1);
    const u32 k_tile = quotient(index, a.row_tiles()), tile = index - i64(k_tile) * a.row_tiles();
    const u32 g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
    const RowFactors* rows = a.rows + i64(tile) * TILE_ROWS + g;
    FoldedCodes codes;
    PackedTile(a.tile(0, k_tile, tile)).fold(codes, {rows[0].factor, rows[8].factor});
    to_signed(codes, codes);
    const i64 group = i64(k_tile) * ceil_div(a.row_tiles(), 2) + tile / 2;
    auto* lines = (Chunk<16>(*)[8])a.out + group * LINE_GROUP;
#pragma unroll
    for (int turn = 0; turn < 4; ++turn) {
        const int half = turn / 2, i = turn % 2;
        const u32 line = line_of(tile % 2 * TILE_ROWS + 8 * half + g);
        const u32 *first = codes[2 * i] + half, *second = codes[2 * i + 1] + half;
        lines[line][place_of_chunk(2 * t + i) ^ line % 8] = {first[0], first[2], second[0],
                                                             second[2]};
    }
    // The product waits only for this kernel, which must therefore outlast the one that folds x.
    if (blockIdx.x == gridDim.x - 1) wait_for_previous_kernel();
}
