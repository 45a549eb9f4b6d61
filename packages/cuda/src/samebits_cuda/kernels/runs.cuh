// How the quantize kernels read a run of x.
#pragma once
#include "fields.cuh"
#include "floats.cuh"
#include "reduce.cuh"

static_assert(X_FILL == 0, "load_chunk fills with zeros");

// x as lines of elements. With `wrap`, one line runs through the rows of a matrix that wide.
struct Matrix {
    const u8* data;
    i64 lines, line_elems, row_stride, column_stride, wrap;
};

// ROWS is above 1 for a transposed x. A thread block then reads a tile of so many lines at a time.
constexpr int ROW_THREADS = THREADS / ROWS, TILE_ELEMS = ROW_THREADS * RUN;

// Loads the tile down its columns, as it lies in memory, and hands it out along its rows. The lines
// from `end` on do not exist.
DEVICE void load_transposed(float (&x)[RUN], const Matrix& m, i64 line, i64 first, i64 end) {
    constexpr int CHUNK_ROWS = smaller(ROWS, int(16 / sizeof(X))),
                  COLUMN_CHUNKS = ROWS / CHUNK_ROWS;
    constexpr int TURNS = RUN / CHUNK_ROWS;
    // One chunk of padding after each run's columns spreads a warp's reads over the banks.
    __shared__ Chunk<16> tile[ROW_THREADS][RUN * COLUMN_CHUNKS + 1];
    const int own_row = threadIdx.x / ROW_THREADS, own_run = threadIdx.x % ROW_THREADS;
    const i64 row = line - own_row + threadIdx.x % COLUMN_CHUNKS * CHUNK_ROWS;
    Chunk<16> chunks[TURNS];
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
        const i64 column = first - own_run * RUN + (turn * THREADS + threadIdx.x) / COLUMN_CHUNKS;
        const int valid = column < m.line_elems ? valid_items(row, end, CHUNK_ROWS) : 0;
        chunks[turn] = load_chunk<16>(m.data + (row + column * m.column_stride) * sizeof(X),
                                      valid * sizeof(X));
    }
    __syncthreads();  // An earlier call may still be reading.
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
        const u32 chunk = turn * THREADS + threadIdx.x;
        tile[chunk / (RUN * COLUMN_CHUNKS)][chunk % (RUN * COLUMN_CHUNKS)] = chunks[turn];
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < RUN; ++i)
        x[i] = upcast<X>(load_bits<X>((const u8*)tile[own_run], i * ROWS + own_row));
}

// A thread's RUN consecutive elements, from `first` in `line`, if that is before `end`. Gives how
// many exist. For a transposed x, every thread must call it, with its place in the tile.
DEVICE int load_run(float (&x)[RUN], const Matrix& m, i64 line, i64 first, i64 end) {
    const int valid = line < end ? valid_items(first, m.line_elems, RUN) : 0;
    if constexpr (ROWS > 1) {
        load_transposed(x, m, line, first, end);
    } else if constexpr (!STRIDED) {
        const u8* from = m.data + (line * m.row_stride + first) * sizeof(X);
        const auto chunk = load_chunk<RUN * sizeof(X)>(from, valid * sizeof(X));
#pragma unroll
        for (int i = 0; i < RUN; ++i) x[i] = upcast<X>(chunk.template get<8 * sizeof(X)>(i));
    } else {
        i64 row = m.wrap ? first / m.wrap : line, column = m.wrap ? first % m.wrap : first;
#pragma unroll
        for (int i = 0; i < RUN; ++i) {
            const i64 index = row * m.row_stride + column * m.column_stride;
            x[i] = upcast<X>(i < valid ? load_bits<X>(m.data, index) : X_FILL);
            if (++column == m.wrap) ++row, column = 0;
        }
    }
    return valid;
}

// A NaN if the run has one.
DEVICE float largest_magnitude(const float (&x)[RUN]) {
    float largest = 0.0f;
#pragma unroll
    for (int i = 0; i < RUN; ++i) largest = larger_or_nan(largest, fabsf(x[i]));
    return largest;
}
