// Lays x out for the prefill matmul (x_tiles.cuh): from its planes or, if X is a type, from its
// floats.
//
// A thread takes X_RUN columns of one token, and a thread block some tokens of one x tile.
#include "activations.cuh"
#include "x_tiles.cuh"

struct Arguments {
    Buffers x;  // With floats, they are in the place of the codes.
    u8* x_tiles;
    i64 m, k;
};

constexpr int TOKEN_THREADS = X_TILE_ELEMS / X_RUN, BLOCK_TOKENS = THREADS / TOKEN_THREADS;
static_assert(TOKENS % BLOCK_TOKENS == 0 && MATMUL_FILL == 0);

template <class T> DEVICE QuantizedRun load_run(const Arguments& a, i64 token, i64 first) {
    if constexpr (!same<T, Absent>) {
        return quantize_run<T>(load_floats<T>(a.x.code, a.m, a.k, token, first));
    } else {
        const i64 blocks = ceil_div(a.k, larger(X_BLOCK_ELEMS, 1));
        const i64 pitch = X_BLOCK_ELEMS ? blocks * X_BLOCK_ELEMS : a.k;
        const int valid = token < a.m ? valid_items(first, a.k, X_RUN) : 0;
        QuantizedRun run = {load_chunk<X_RUN>(a.x.code + token * pitch + first, valid)};
        if (X_BLOCK_ELEMS && valid) {
            const i64 block = token * blocks + first / larger(X_BLOCK_ELEMS, 1);
            run.scale = ((const float*)a.x.scale)[block];
            if constexpr (Minimum::present) run.sum = ((const float*)a.x.sum)[block];
        }
        return run;
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) make_x_tiles(const Arguments a) {
    let_next_kernel_start();  // The matmul that follows can fetch its weights meanwhile.
    wait_for_previous_kernel();
    // Neighbouring thread blocks go along K, so that together they read whole rows.
    const u32 steps = ceil_div(a.k, X_TILE_ELEMS), step = blockIdx.x % steps;
    const i64 token = i64(blockIdx.x / steps) * BLOCK_TOKENS + threadIdx.x / TOKEN_THREADS;
    const int column = threadIdx.x % TOKEN_THREADS * X_RUN, in_tile = u64(token) % TOKENS;
    const i64 first = i64(step) * X_TILE_ELEMS + column;
    const QuantizedRun run = load_run<X>(a, token, first);

    u8* x_tile = a.x_tiles + (u64(token) / TOKENS * steps + step) * X_TILE_BYTES;
#pragma unroll
    for (int i = 0; i < X_RUN / 4; ++i)
        *(u32*)(x_tile + x_tile_byte(in_tile, column + 4 * i)) = run.codes.word[i];
    if (X_BLOCK_ELEMS && column % larger(X_BLOCK_ELEMS, 1) == 0) {
        const int slot = column / larger(X_BLOCK_ELEMS, 1) * TOKENS + place_of_token(in_tile);
        ((float*)(x_tile + DX_AT))[slot] = first < a.k ? read_factor(run.scale) : 0.0f;
        if constexpr (Minimum::present) ((float*)(x_tile + SUMS_AT))[slot] = read_factor(run.sum);
    }
}
