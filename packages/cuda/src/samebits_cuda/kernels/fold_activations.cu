// fold_activations. A thread block takes one token, which stays in its registers. Eight threads
// share a block of x, and each has 16 elements of RUNS blocks.
//
// If TILED, the result goes into x tiles. If X is Absent, x is folded already, and is only moved
// there.
#include "floats.cuh"
#include "folded_x_tiles.cuh"
#include "reduce.cuh"

struct Planes {
    u8* codes;
    int* multipliers;
    float* steps;
};

struct Arguments {
    Planes from, to;  // Floats are in the place of codes, and so are x tiles.
    i64 k, blocks, split_blocks;
    const int* slots;  // If there are any: where each of a token's copies goes.
    i64 copies;
};

constexpr int RUN = 16, SHARING = FOLD_BLOCK_ELEMS / RUN, PIECES = TILED ? 4 : 1;

DEVICE u32 block_of(int run) { return (run * THREADS + threadIdx.x) / SHARING; }

// The thread's elements of a block: consecutive ones, or those of one chunk of an x tile.
template <class T> struct Run {
    Chunk<RUN / PIECES * sizeof(T)> pieces[PIECES];

    DEVICE void load(const u8* row, u32 block, int k) {
#pragma unroll
        for (int i = 0; i < PIECES; ++i) {
            const int column =
                block * FOLD_BLOCK_ELEMS + 32 * i + threadIdx.x % SHARING * (RUN / PIECES);
            pieces[i] = load_chunk<sizeof(pieces[0])>(row + column * sizeof(T),
                                                      (k - column) * int(sizeof(T)));
        }
    }
    DEVICE float operator[](int i) const {
        return upcast<T>(pieces[i * PIECES / RUN].template get<8 * sizeof(T)>(i % (RUN / PIECES)));
    }
};

struct Token {
    Chunk<RUN> codes[RUNS];
    u32 multipliers[RUNS];
    float step;
};

template <class T> DEVICE T add(T a, T b) { return a + b; }

// fold_activations.heights. Adding 2^23 toward zero leaves the integer part in the low bits.
template <class T> DEVICE u32 height(const Run<T>& x, float amax) {
    const float scale = float(FOLD_LIMIT) / fmaxf(amax, BLOCK_FLOOR);
    u32 sum = 0;
#pragma unroll
    for (int i = 0; i < RUN; ++i) sum += __float_as_uint(__fadd_rz(fabsf(x[i]) * scale, 0x1p23f));
    sum = reduce<SHARING>(sum, add<u32>) % (1 << 23) / FOLD_BLOCK_ELEMS + FOLD_HEIGHT_MARGIN;
    return smaller(larger(sum, u32(FOLD_LEAST_HEIGHT)), u32(FOLD_LIMIT));
}

template <class T> DEVICE void read(Token& token, const Arguments& a, T) {
    Run<T> x[RUNS];
#pragma unroll
    for (int run = 0; run < RUNS; ++run)
        x[run].load(a.from.codes + blockIdx.x * a.k * sizeof(T), block_of(run), a.k);
    float amax[RUNS] = {}, top = 0.0f;
    u32 h[RUNS], t[RUNS];
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
#pragma unroll
        for (int i = 0; i < RUN; ++i) amax[run] = larger_or_nan(amax[run], fabsf(x[run][i]));
        amax[run] = reduce_amax<SHARING>(amax[run]);
        top = larger_or_nan(top, amax[run]);
        h[run] = height(x[run], amax[run]);
    }
    top = reduce_amax<THREADS>(top);

    // fold_activations.multipliers, with T and H in the halves of one sum.
    const float per_tick = float(FOLD_TICKS) / top;
    u64 both = 0;
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
        t[run] = __float2uint_rz(amax[run] * per_tick) + 1;
        if (block_of(run) < a.blocks && threadIdx.x % SHARING == 0)
            both += u64(h[run]) << 32 | t[run] * h[run];
    }
    both = reduce<THREADS>(both, add<u64>);
    const int heights = both >> 32;
    const u32 weighted = both,
              budget = larger(FOLD_BUDGET - 2 * heights, (FOLD_BUDGET - heights) >> 1);
    const float step = top * (float(weighted) / (float(FOLD_TICKS) * float(FOLD_LIMIT * budget)));
    const bool zeros = top < FOLD_AMAX_FLOOR, usable = !zeros && step < FOLD_STEP_CEILING;
    token.step = usable ? step : zeros ? 0.0f : __uint_as_float(NAN_F32);

#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
        token.multipliers[run] = usable ? (t[run] * budget + weighted - 1) / weighted | 1 : 1;
        const float scale = 1.0f / (step * float(token.multipliers[run]));
#pragma unroll
        for (int word = 0; word < RUN / 4; ++word) {
            u32 rounded[4];
#pragma unroll
            for (int i = 0; i < 4; ++i)
                rounded[i] = __float_as_uint(x[run][4 * word + i] * scale + ROUNDER);
            token.codes[run].word[word] = usable ? low_bytes(rounded) : 0;
        }
    }
}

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
#pragma unroll
        for (int run = 0; run < RUNS; ++run) {
            if (block_of(run) >= a.blocks) break;
            u8* tile = a.to.codes + (slot / TOKENS * a.blocks + block_of(run)) * X_TILE_BYTES;
            *(Chunk<RUN>*)(tile + chunk_start(slot % TOKENS, threadIdx.x % SHARING)) =
                token.codes[run];
            if (leads)
                ((u32*)(tile + RATIOS_START))[ratio_index(slot % TOKENS)] = token.multipliers[run];
        }
    }
}

DEVICE void write_planes(const Token& token, const Arguments& a) {
    if (threadIdx.x == 0) a.to.steps[blockIdx.x] = token.step;
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
        if (block_of(run) >= a.blocks) break;
        const i64 block = blockIdx.x * a.blocks + block_of(run);
        ((Chunk<RUN>*)a.to.codes)[block * SHARING + threadIdx.x % SHARING] = token.codes[run];
        if (threadIdx.x % SHARING == 0) a.to.multipliers[block] = token.multipliers[run];
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) fold_activations(const Arguments a) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    Token token;
    read(token, a, X{});
    if constexpr (TILED)
        write_tiles(token, a);
    else
        write_planes(token, a);
}
