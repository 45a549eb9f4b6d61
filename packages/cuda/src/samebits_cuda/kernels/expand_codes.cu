// Unpacks a prepared weight's codes to signed bytes, for a wide matmul of very many tokens.
//
// A warp takes one tile's slab. Each word that its lanes make is 8 rows by 16 codes, which is the
// unit in which tensor cores read from shared memory:
//
//     [slab][tile][row half][dot][half of the octet][lane][4 codes]
#include "unpacking.cuh"

struct Arguments {
    Buffers weight;
    u32* expanded;
    i64 slabs, tiles;
};

extern "C" __global__ void __launch_bounds__(THREADS) expand_codes(const Arguments a) {
    static_assert(!SMALL_BLOCKS, "a slab has one zero point to a row");
    let_next_kernel_start();
    wait_for_previous_kernel();
    const i64 index = u64(thread_index()) / WARP, slab = quotient(index, a.tiles);
    if (slab >= a.slabs) return;
    const SlabCodes codes(a.weight.code + index * TILE_SLAB_BYTES);
    const int lane = threadIdx.x % WARP;
    u32 zero_points[2] = {};
#pragma unroll
    for (int half = 0; half < 2 && ZeroPoint::present; ++half) {
        const i64 row = (index - slab * a.tiles) * TILE_ROWS + half * HALF_TILE + lane / 4;
        const i64 slot =
            value_slot<ZeroPoint>(row, u64(slab) * SLAB_ELEMS / ZeroPoint::elems, a.tiles);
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
