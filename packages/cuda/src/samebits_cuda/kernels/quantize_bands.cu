// quantize, where a block has BLOCK_ROWS rows.
//
// A thread block takes one block, and keeps it in registers between its amax and its codes. For a
// transposed x, neighbouring threads take neighbouring rows, so that loads are coalesced.
#include "encoders.cuh"

struct Arguments {
    Matrix x;
    Buffers planes;
    i64 line_blocks, sheet_lines, sheet_bands;
};

constexpr int ROW_THREADS = BLOCK_ELEMS / RUN, TURN_ROWS = THREADS / ROW_THREADS;
constexpr int TURNS = BLOCK_ROWS / TURN_ROWS;
static_assert(FAMILY == Family::minifloat && BLOCK_ROWS % TURN_ROWS == 0);

extern "C" __global__ void __launch_bounds__(THREADS) quantize_bands(const Arguments a) {
    const u32 band = blockIdx.x / u32(a.line_blocks), sheet = band / u32(a.sheet_bands);
    const int own_row = ROWS > 1 ? threadIdx.x % TURN_ROWS : threadIdx.x / ROW_THREADS;
    const int own_run = ROWS > 1 ? threadIdx.x / TURN_ROWS : threadIdx.x % ROW_THREADS;
    const i64 first = (blockIdx.x - band * a.line_blocks) * BLOCK_ELEMS + own_run * RUN;
    const auto line_of = [&](int turn) {
        const i64 row = (band - sheet * a.sheet_bands) * BLOCK_ROWS + turn * TURN_ROWS + own_row;
        return row < a.sheet_lines ? sheet * a.sheet_lines + row : a.x.lines;
    };

    float x[TURNS][RUN];
    int valid[TURNS];
    u32 largest = 0;
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn)
        valid[turn] = load_run(x[turn], a.x, line_of(turn), first);
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) largest = larger(largest, largest_magnitude(x[turn]));
    const float amax = reduce_amax<THREADS, 1>(largest);
    const float scale = is_finite(amax) ? minifloat_scale(amax) : __uint_as_float(NAN_F32);
    if (threadIdx.x == 0) store_field<Scale>(a.planes.scale, blockIdx.x, scale_bits(scale));

#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
        int codes[RUN] = {};
        if (is_finite(amax) && amax >= BLOCK_FLOOR) encode_minifloat(codes, x[turn], scale);
        store_codes(a.planes.code, line_of(turn) * a.x.line_elems + first, codes, valid[turn]);
    }
}
