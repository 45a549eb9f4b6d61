// quantize, with one scale per row. A thread block takes ROWS rows, and rereads them from cache.
#include "whole.cuh"

struct Arguments {
    Matrix x;
    Buffers planes;
};

extern "C" __global__ void __launch_bounds__(THREADS) quantize_rows(const Arguments a) {
    let_next_kernel_start();  // The matmul that follows can fetch its weights meanwhile.
    wait_for_previous_kernel();
    const i64 tiles = ceil_div(a.x.line_elems, TILE_ELEMS);
    float largest = 0.0f;
    for (i64 tile = 0; tile < tiles; ++tile) {
        largest = larger_or_nan(largest, largest_at(a.x, position_in(blockIdx.x, tile)));
    }
    const float amax = reduce_amax<ROW_THREADS>(largest);
    const Position start = position_in(blockIdx.x, 0);
    if (start.first == 0 && start.row < a.x.lines)
        store_scale<Scale>(a.planes.scale, start.row, amax);
    for (i64 tile = 0; tile < tiles; ++tile) {
        encode_at(a.planes, a.x, position_in(blockIdx.x, tile), amax);
    }
}
