// Folds a whole weight once, for very many tokens. A warp takes a tile, and writes its w8 as
// [dot][lane][the lane's left operand].
#include "folded_result.cuh"
#include "folded_tile.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) expand_tiles(const Arguments a) {
    let_next_kernel_start();
    const i64 tile = smaller(thread_index() / WARP, a.k_tiles * a.row_tiles() - 1);
    const RowFactors* rows = a.rows +
                             (tile - quotient(tile, a.row_tiles()) * a.row_tiles()) * TILE_ROWS +
                             threadIdx.x % WARP / 4;
    FoldedCodes codes;
    PackedTile(a.tiles + tile * TILE_BYTES).fold(codes, {rows[0].factor, rows[8].factor});
    to_signed(codes, codes);
    wait_for_previous_kernel();
#pragma unroll
    for (int dot = 0; dot < DOTS; ++dot)
        ((Chunk<16>*)a.out)[(tile * DOTS + dot) * WARP + threadIdx.x % WARP] = {
            codes[dot][0], codes[dot][1], codes[dot][2], codes[dot][3]};
}
