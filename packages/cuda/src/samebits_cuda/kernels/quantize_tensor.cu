// quantize, where the whole tensor's amax decides, in two launches on the same grid.
//
// The first leaves one amax per thread block, so that nothing needs atomics or an initial value.
// The second (ENCODE) walks the tiles backwards, since the last ones read are still in L2.
#include "whole.cuh"

struct Arguments {
    Matrix x;
    Buffers planes;
    float* partial_amax;
    i64 row_tiles, tiles, rows;
};

extern "C" __global__ void __launch_bounds__(THREADS) quantize_tensor(const Arguments a) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    const auto position_of = [&](i64 tile) {
        const i64 row_tile = quotient(tile, a.row_tiles);
        return position_in(row_tile, tile - row_tile * a.row_tiles);
    };
    float largest = 0.0f;
    if constexpr (ENCODE) {
        for (u32 i = threadIdx.x; i < gridDim.x; i += THREADS) {
            largest = larger_or_nan(largest, a.partial_amax[i]);
        }
    } else {
#pragma unroll 2
        for (i64 tile = blockIdx.x; tile < a.tiles; tile += gridDim.x) {
            largest = larger_or_nan(largest, largest_at(a.x, position_of(tile)));
        }
    }
    const float amax = reduce_amax<THREADS>(largest);
    if constexpr (ENCODE) {
        if constexpr (RowScale::present) {
            for (i64 row = thread_index(); row < a.rows; row += gridDim.x * THREADS)
                store_scale<RowScale>(a.planes.row_scale, row, amax);
        } else if (thread_index() == 0) {
            store_scale<Scale>(a.planes.scale, 0, amax);
        }
        for (i64 tile = a.tiles - 1 - blockIdx.x; tile >= 0; tile -= gridDim.x) {
            encode_at(a.planes, a.x, position_of(tile), amax);
        }
    } else if (threadIdx.x == 0) {
        a.partial_amax[blockIdx.x] = amax;
    }
}
