// transpose_u4: a matrix of nibbles, with no padding between its rows.
//
// With WORDS, rows are whole aligned words on both sides. A thread then transposes squares of 8 x 8
// nibbles in registers, and a block turns its TILE x TILE nibbles in shared memory, so that loads
// and stores are both coalesced. Otherwise a thread gathers one byte of the result.
#include "memory.cuh"

struct Arguments {
    const u8* packed;
    u8* out;
    i64 rows, columns;
};

constexpr int SQUARE = 8;
static_assert(TILE == SQUARE * WARP);

// Swaps the off-diagonal quarters of squares of 8, then 4, then 2 nibbles.
DEVICE void transpose_square(u32 (&rows)[SQUARE]) {
#pragma unroll
    for (int side = 4; side > 0; side /= 2) {
        const u32 low = side == 4 ? 0x0000ffff : side == 2 ? 0x00ff00ff : 0x0f0f0f0f;
#pragma unroll
        for (int i = 0; i < SQUARE; ++i) {
            if (i & side) continue;
            const u32 upper = rows[i], lower = rows[i | side];
            rows[i] = (upper & low) | (lower << 4 * side & ~low);
            rows[i | side] = (upper >> 4 * side & low) | (lower & ~low);
        }
    }
}

DEVICE void transpose_tile(const Arguments& a) {
    constexpr int WARPS = THREADS / WARP, SQUARES = WARP / WARPS;
    __shared__ u32 turned[SQUARE][WARP][WARP + 1];  // The padding avoids bank conflicts.
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    const i64 row_words = a.columns / SQUARE, out_words = a.rows / SQUARE;
    const u32 row_tiles = ceil_div(a.columns, TILE);
    const i64 first_word = i64(blockIdx.x % row_tiles) * WARP,
              first_out = i64(blockIdx.x / row_tiles) * WARP;

    u32 squares[SQUARES][SQUARE] = {};
#pragma unroll
    for (int s = 0; s < SQUARES; ++s) {
        const i64 square_row = first_out + s * WARPS + warp;
        if (square_row >= out_words || first_word + lane >= row_words) continue;
        const u32* from =
            (const u32*)a.packed + square_row * SQUARE * row_words + first_word + lane;
#pragma unroll
        for (int i = 0; i < SQUARE; ++i) squares[s][i] = from[i * row_words];
    }
#pragma unroll
    for (int s = 0; s < SQUARES; ++s) {
        transpose_square(squares[s]);
#pragma unroll
        for (int i = 0; i < SQUARE; ++i) turned[i][lane][s * WARPS + warp] = squares[s][i];
    }
    __syncthreads();
#pragma unroll
    for (int s = 0; s < SQUARES; ++s) {
        const i64 word = first_word + s * WARPS + warp;
        if (word >= row_words || first_out + lane >= out_words) continue;
        u32* to = (u32*)a.out + word * SQUARE * out_words + first_out + lane;
#pragma unroll
        for (int i = 0; i < SQUARE; ++i) to[i * out_words] = turned[i][s * WARPS + warp][lane];
    }
}

DEVICE void gather_byte(const Arguments& a) {
    const i64 count = a.rows * a.columns, first = 2 * thread_index();
    u32 byte = 0;
    for (int i = 0; i < 2 && first + i < count; ++i) {
        const i64 column = quotient(first + i, a.rows), row = first + i - column * a.rows;
        const i64 source = row * a.columns + column;
        byte |= (a.packed[source / 2] >> source % 2 * 4 & 15) << 4 * i;
    }
    if (first < count) a.out[first / 2] = byte;
}

extern "C" __global__ void __launch_bounds__(THREADS) transpose_u4(const Arguments a) {
    if constexpr (WORDS) transpose_tile(a);
    if constexpr (!WORDS) gather_byte(a);
}
