// matmul, for a table format whose blocks cross rows (matmul.overlap).
//
// Such weights are rare, so this is the plain kernel: one thread per slice of one output.
#include "product.cuh"

DEVICE int level_of(u32 code) {
    const u32 word = code < 8 ? (code < 4 ? TABLE_WORD_0 : TABLE_WORD_1)
                              : (code < 12 ? TABLE_WORD_2 : TABLE_WORD_3);
    return i8(word >> code % 4 * 8);
}

DEVICE float slice_sum(const Arguments& a, i64 token, i64 row, int slice) {
    const i64 tiles = ceil_div(a.n, TILE_ROWS), x_blocks = ceil_div(a.k, X_BLOCK_ELEMS);
    const i8* qx = (const i8*)a.x.code + token * x_blocks * X_BLOCK_ELEMS;
    const i64 end = slice_start(a, slice + 1);
    float sum = 0.0f;
    for (i64 column = slice_start(a, slice); column < end;) {
        const i64 block = (row * a.k + column) / BLOCK_ELEMS, x_block = column / X_BLOCK_ELEMS;
        const i64 block_end = (block + 1) * BLOCK_ELEMS - row * a.k;
        const i64 term_end = smaller(smaller(block_end, (x_block + 1) * X_BLOCK_ELEMS), end);
        const float scale =
            block_scale(a, load_bits<Scale::Value>(a.weight.scale, block), row, column);
        int dot = 0;
        for (; column < term_end; ++column) {
            dot += level_of(prepared_code(a.weight.code, row, column, tiles)) * qx[column];
        }
        const float dw = weight_factor(scale, 0);
        const float dx = read_factor(((const float*)a.x.scale)[token * x_blocks + x_block]);
        sum += float(dot) * (dw * dx);
    }
    return sum;
}

extern "C" __global__ void __launch_bounds__(THREADS) matmul_crossing(const Arguments a) {
    static_assert(TABLE_SIZE == 16 && WARP % SLICES == 0);
    const i64 output = thread_index() / SLICES, token = quotient(output, a.n),
              row = output - token * a.n;
    const int slice = threadIdx.x % SLICES;
    const float sum = token < a.m ? slice_sum(a, token, row, slice) : 0.0f;
    float total = 0.0f;
    for (int s = 0; s < SLICES; ++s) total += __shfl_sync(ALL_LANES, sum, threadIdx.x - slice + s);
    if (token < a.m && slice == 0) store_result(a, token, row, total);
}
