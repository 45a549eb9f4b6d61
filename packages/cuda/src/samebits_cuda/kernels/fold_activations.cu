// fold_activations. A thread block or a cluster takes one token. If TILED, the result goes into x
// tiles. If X is Absent, x is folded already, and is only moved there.
#include "folded_token.cuh"
#include "folded_x_tiles.cuh"

static_assert(CLUSTER == 1 || !TILED, "a ratio needs the next block's multiplier");

struct Planes {
    u8* codes;
    int* multipliers;
    float* steps;
};

struct Arguments {
    Planes from, to;  // x tiles are in the place of codes.
    i64 k, blocks, split_blocks;
    const int* slots;  // If there are any: where each of a token's copies goes.
    int* pairs;        // The inverse of that.
    i64 copies;
    Source source;
};

DEVICE void read(Token& token, const Arguments& a, Absent) {
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
        const i64 block = blockIdx.x * a.blocks + smaller(i64(block_of(run)), a.blocks - 1);
        const u32* words = (const u32*)a.from.codes + block * (FOLD_BLOCK_ELEMS / 4);
#pragma unroll
        for (int i = 0; i < 4; ++i)
            token.codes[run].word[i] = words[SHARING * i + threadIdx.x % SHARING];
        token.multipliers[run] = a.from.multipliers[block];
    }
    token.step = a.from.steps[blockIdx.x];
}

// Modulo 2^32. The start is right in five bits, and each of Newton's steps doubles that.
DEVICE u32 inverse(u32 odd) {
    u32 found = 3 * odd ^ 2;
#pragma unroll
    for (int i = 0; i < 3; ++i) found *= 2 - odd * found;
    return found;
}

DEVICE void write_tiles(Token& token, const Arguments& a) {
    __shared__ u32 multipliers[RUNS * THREADS / SHARING + 1];
    const bool leads = threadIdx.x % SHARING == 0;
#pragma unroll
    for (int run = 0; run < RUNS; ++run)
        if (leads) multipliers[block_of(run)] = token.multipliers[run];
    __syncthreads();
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
        const u32 next = block_of(run) + 1;
        if (next < a.blocks && next % u32(a.split_blocks))
            token.multipliers[run] *= inverse(multipliers[next]);
    }
    for (u32 copy = 0; copy < a.copies; ++copy) {
        const u32 slot = a.slots ? a.slots[blockIdx.x * a.copies + copy] : blockIdx.x;
        if (threadIdx.x == 0) a.to.steps[slot] = token.step;
        if (threadIdx.x == 0 && a.slots) a.pairs[slot] = blockIdx.x * a.copies + copy;
#pragma unroll
        for (int run = 0; run < RUNS; ++run) {
            if (block_of(run) >= a.blocks) break;
            u8* tile = a.to.codes + (slot / TOKENS * a.blocks + block_of(run)) * X_TILE_BYTES;
            *(Chunk<X_RUN>*)(tile + chunk_start(slot % TOKENS, threadIdx.x % SHARING)) =
                token.codes[run];
            if (leads)
                ((u32*)(tile + RATIOS_START))[ratio_index(slot % TOKENS)] = token.multipliers[run];
        }
    }
}

template <class T> DEVICE void read(Token& token, const Arguments& a, T) {
    fold_token<T, TILED ? 4 : 1>(token, a.source, own_row(), a.k, a.blocks);
}

extern "C" __global__ void CLUSTERED __launch_bounds__(THREADS)
    fold_activations(const Arguments a) {
    let_next_kernel_start();
    prefetch_norm<X>(a.source, a.k);
    wait_for_previous_kernel();
    Token token;
    read(token, a, X{});
    if constexpr (TILED) return write_tiles(token, a);
    const i64 first = own_row() * a.blocks;
    write_planes(token, a.to.codes + first * FOLD_BLOCK_ELEMS, a.to.multipliers + first, a.blocks);
    if (thread_in_row() == 0) a.to.steps[own_row()] = token.step;
}
