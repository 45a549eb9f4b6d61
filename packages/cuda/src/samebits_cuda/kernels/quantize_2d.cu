// quantize, where a block has BLOCK_ROWS rows.
//
// A thread block takes one block, and keeps it in registers between its amax and its codes.
#include "encoders.cuh"

struct Arguments {
    Matrix x;
    Buffers planes;
    i64 line_blocks, matrix_rows, matrix_scale_rows;
};

constexpr int BLOCK_THREADS = BLOCK_ELEMS / RUN, TURN_ROWS = THREADS / BLOCK_THREADS;
constexpr int TURNS = BLOCK_ROWS / TURN_ROWS;
static_assert(FAMILY == Family::minifloat && BLOCK_ROWS % TURN_ROWS == 0 &&
              (ROWS == 1 || ROWS == TURN_ROWS));

extern "C" __global__ void __launch_bounds__(THREADS) quantize_2d(const Arguments a) {
    const u32 scale_row = blockIdx.x / u32(a.line_blocks),
              matrix = scale_row / u32(a.matrix_scale_rows);
    const i64 first =
        (blockIdx.x - scale_row * a.line_blocks) * BLOCK_ELEMS + threadIdx.x % BLOCK_THREADS * RUN;
    const i64 line = matrix * a.matrix_rows +
                     (scale_row - matrix * a.matrix_scale_rows) * BLOCK_ROWS +
                     threadIdx.x / BLOCK_THREADS;

    float x[TURNS][RUN], largest = 0.0f;
    int valid[TURNS];
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn)
        valid[turn] =
            load_run(x[turn], a.x, line + turn * TURN_ROWS, first, (matrix + 1) * a.matrix_rows);
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn)
        largest = larger_or_nan(largest, largest_magnitude(x[turn]));
    const float amax = reduce_amax<THREADS>(largest);
    const float scale = is_finite(amax) ? minifloat_scale(amax) : __uint_as_float(NAN_F32);
    if (threadIdx.x == 0) store_field<Scale>(a.planes.scale, blockIdx.x, scale_bits(scale));

#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
        int codes[RUN] = {};
        if (is_finite(amax) && amax >= BLOCK_FLOOR) encode_minifloat(codes, x[turn], scale);
        store_codes(a.planes.code, (line + turn * TURN_ROWS) * a.x.line_elems + first, codes,
                    valid[turn]);
    }
}
