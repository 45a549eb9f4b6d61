// Unpacks a prepared weight's codes to signed bytes, for a prefill matmul of very many tokens.
//
// A warp takes 16 rows of one K tile. Each word that its lanes make is 8 rows by 16 codes, which is
// the unit in which tensor cores read from shared memory:
//
//     [K tile][tile][row half][dot][half of the octet][lane][4 codes]
#include "unpacking.cuh"

struct Arguments {
    Buffers weight;
    u32* expanded;
    i64 k_tiles, tiles;
};

extern "C" __global__ void __launch_bounds__(THREADS) expand_codes(const Arguments a) {
    static_assert(!SMALL_BLOCKS, "a k_tile has one zero point to a row");
    let_next_kernel_start();
    wait_for_previous_kernel();
    const i64 index = u64(thread_index()) / WARP, k_tile = quotient(index, a.tiles);
    if (k_tile >= a.k_tiles) return;
    const KTileCodes codes(a.weight.code + index * TILE_K_TILE_BYTES);
    const int lane = threadIdx.x % WARP;
    u32 zero_points[2] = {};
#pragma unroll
    for (int half = 0; half < 2 && ZeroPoint::present; ++half) {
        const i64 row = (index - k_tile * a.tiles) * TILE_ROWS + half * HALF_TILE + lane / 4;
        const i64 slot =
            value_slot<ZeroPoint>(row, u64(k_tile) * K_TILE_ELEMS / ZeroPoint::elems, a.tiles);
        zero_points[half] = a.weight.zero_point[slot] & LARGEST_CODE;
    }
#pragma unroll
    for (int dot = 0; dot < 2; ++dot) {
        WeightOctets octets;
        codes.unpack(octets, dot, zero_points);
#pragma unroll
        for (int i = 0; i < 4; ++i)
            a.expanded[(((index * 2 + i % 2) * 2 + dot) * 2 + i / 2) * WARP + lane] = octets[i];
    }
}
