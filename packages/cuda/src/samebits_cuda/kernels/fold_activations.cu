// fold_activations. A thread block or a cluster takes one token. If TILED, the result goes into x
// tiles, in the order of columns that a packed or an EXPANDED weight has. If X is Absent, x is
// folded already, and is only moved there.
#include "expanded_tiles.cuh"
#include "folded_token.cuh"
#include "folded_x_tiles.cuh"

static_assert(CLUSTER == 1 || !TILED, "a ratio needs the next block's multiplier");

constexpr bool INTERLEAVED = TILED && !EXPANDED;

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
    const u32 own = threadIdx.x % BLOCK_THREADS;
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
        const i64 block = blockIdx.x * a.blocks + smaller(i64(block_of(run)), a.blocks - 1);
        const u32* words = (const u32*)a.from.codes + block * (FOLD_BLOCK_ELEMS / 4);
#pragma unroll
        for (int i = 0; i < 4; ++i)
            token.codes[run].word[i] = words[INTERLEAVED ? BLOCK_THREADS * i + own : 4 * own + i];
    }
    token.multiplier =
        a.from.multipliers[blockIdx.x * a.blocks + smaller(i64(own_block()), a.blocks - 1)];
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
    __shared__ u32 multipliers[RUNS * THREADS / BLOCK_THREADS + 1];
    const u32 own = threadIdx.x % BLOCK_THREADS, chunk = EXPANDED ? place_of_chunk(own) : own;
    const u32 blocks = a.blocks, next = own_block() + 1;
    if (leads_block(blocks)) multipliers[own_block()] = token.multiplier;
    __syncthreads();
    u32 ratio = token.multiplier;
    if (next < blocks && (EXPANDED || next % u32(a.split_blocks)))
        ratio *= inverse(multipliers[next]);
    for (u32 copy = 0; copy < a.copies; ++copy) {
        const u32 slot = a.slots ? a.slots[blockIdx.x * a.copies + copy] : blockIdx.x;
        if (threadIdx.x == 0) a.to.steps[slot] = token.step;
        if (threadIdx.x == 0 && a.slots) a.pairs[slot] = blockIdx.x * a.copies + copy;
        u8* tiles = a.to.codes + slot / TOKENS * a.blocks * X_TILE_BYTES;
#pragma unroll
        for (int run = 0; run < RUNS; ++run) {
            u8* tile = tiles + block_of(run) * X_TILE_BYTES;
            if (block_of(run) < blocks)
                *(Chunk<X_RUN>*)(tile + chunk_start(slot % TOKENS, chunk)) = token.codes[run];
        }
        u32* ratios = (u32*)(tiles + own_block() * X_TILE_BYTES + RATIOS_START);
        if (leads_block(blocks)) ratios[place_of_token(slot % TOKENS)] = ratio;
    }
}

template <class T> DEVICE void read(Token& token, const Arguments& a, T) {
    fold_token<T, INTERLEAVED ? 4 : 1>(token, a.source, own_row(), a.k, a.blocks);
}

extern "C" __global__ void CLUSTERED __launch_bounds__(THREADS)
    fold_activations(const Arguments a) {
    if (!EXPANDED) let_next_kernel_start();
    prefetch_norm<X>(a.source, a.k);
    wait_for_previous_kernel();
    // expand_tiles runs beside this kernel, and relies on that wait.
    if (EXPANDED) let_next_kernel_start();
    Token token;
    read(token, a, X{});
    if constexpr (TILED) return write_tiles(token, a);
    const i64 first = own_row() * a.blocks;
    write_planes(token, a.to.codes + first * FOLD_BLOCK_ELEMS, a.to.multipliers + first, a.blocks);
    if (thread_in_row() == 0) a.to.steps[own_row()] = token.step;
}
