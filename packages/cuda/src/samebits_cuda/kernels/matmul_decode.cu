// matmul, for few tokens, and for any number before Hopper (spec/operations/matmul.yaml).
//
// A thread block takes ROW_TILES tiles of the weight and TOKEN_TILES times 8 tokens. Each of its
// warps takes one slice of K, and the slices meet in shared memory, where they are added in order.
// Each warp keeps a ring of STAGES stages of weights in shared memory, and synchronizes with no
// other until the end. A stage has TURN_STEPS steps, which share their waits.
//
// Every product and sum of floats here is a step of the spec. None may be fused or reordered.
#include "activations.cuh"
#include "tokens.cuh"

static_assert(THREADS == SLICES * WARP && UNIT_ELEMS % (TURN_STEPS * STEP_ELEMS) == 0);

constexpr int ROWS = ROW_TILES * TILE_ROWS, TURN_ELEMS = TURN_STEPS * STEP_ELEMS;

// One tile's codes in a stage.
struct Weights {
    const u8* first_k_tile;

    DEVICE void unpack(WeightOctets& octets, int dot) const {
        KTileCodes(first_k_tile + dot / 2 * K_TILE_BYTES).unpack(octets, dot % 2);
    }
};

// matmul.whole_row: the one integer sum goes on.
DEVICE void add_step(int (&totals)[TOKEN_TILES][4], const Weights& w, const TileFactors&,
                     const Tokens (&x)[TOKEN_TILES]) {
#pragma unroll
    for (int dot = 0; dot < STEP_DOTS; ++dot) {
        WeightOctets octets;
        w.unpack(octets, dot);
#pragma unroll
        for (int j = 0; j < TOKEN_TILES; ++j) add_dots(totals[j], octets, x[j].octets[dot]);
    }
}

// matmul.term and matmul.minimum, for each term of the step in order.
DEVICE void add_step(float (&totals)[TOKEN_TILES][4], const Weights& w, const TileFactors& factors,
                     const Tokens (&x)[TOKEN_TILES]) {
    constexpr int TERM_DOTS = STEP_DOTS / STEP_TERMS;
#pragma unroll
    for (int turn = 0; turn < STEP_TERMS * PARTS; ++turn) {
        const int term = turn / PARTS, part = turn % PARTS;
        const RowPair rows = factors[threadIdx.x % WARP / 4][term][part];
        int dots[TOKEN_TILES][4] = {};
#pragma unroll
        for (int i = 0; i < 4 * TOKEN_TILES && ZeroPoint::present; ++i) {
            const int j = i / 4, half = i % 4 / 2, token = i % 2;
            dots[j][i % 4] = rows.half[half].minus_zero_point * x[j].code_sum[term][token];
        }
#pragma unroll
        for (int dot = term * TERM_DOTS; dot < (term + 1) * TERM_DOTS; ++dot) {
            WeightOctets octets;
            w.unpack(octets, dot);
            keep_part(octets, part);
#pragma unroll
            for (int j = 0; j < TOKEN_TILES; ++j) add_dots(dots[j], octets, x[j].octets[dot]);
        }
#pragma unroll
        for (int i = 0; i < 4 * TOKEN_TILES; ++i) {
            const int j = i / 4, half = i % 4 / 2, token = i % 2;
            float value = float(dots[j][i % 4]) * (rows.half[half].dw * x[j].dx[term][token]);
            if constexpr (Minimum::present) value -= rows.half[half].mw * x[j].sum[term][token];
            totals[j][i % 4] += value;
        }
    }
}

struct WarpMemory {
    u8 ring[STAGES][TURN_STEPS][STAGE_BYTES];
    TileFactors factors[TURN_STEPS][ROW_TILES];
};

// Each warp's own memory, and afterwards their sums. The padding spreads a warp's stores over all
// banks.
extern __shared__ __align__(16) u8 shared[];
using Sums = Total[SLICES][TOKEN_TILES * TILE_TOKENS][ROWS + 4];
constexpr int WARPS_BYTES = SLICES * sizeof(WarpMemory);
static_assert(SHARED_BYTES >= WARPS_BYTES + X_BYTES && SHARED_BYTES >= sizeof(Sums));

// If X is a type, x comes as floats, in the place of its codes. Each thread block then quantizes
// all of it into shared memory, which for a few tokens is quicker than waiting for another kernel.
template <class T> DEVICE void quantize_x(Arguments& a) {
    if constexpr (!same<T, Absent>) {
        constexpr int TURNS = 4;  // Their loads are in flight together.
        const u32 row_runs = ceil_div(u32(a.k), X_BLOCK_ELEMS) * X_BLOCK_THREADS,
                  runs = u32(a.m) * row_runs;
        u8* codes = shared + WARPS_BYTES;
        float *scales = (float*)(codes + runs * X_RUN), *sums = scales + runs / X_BLOCK_THREADS;
#pragma unroll 1
        for (u32 first = 0; first < runs; first += TURNS * THREADS) {
            FloatRun<T> floats[TURNS];
#pragma unroll
            for (int turn = 0; turn < TURNS; ++turn) {
                if (first + turn * THREADS >= runs) break;
                const u32 run = first + turn * THREADS + threadIdx.x, token = run / row_runs;
                floats[turn] =
                    load_floats<T>(a.x.code, a.m, a.k, token, (run - token * row_runs) * X_RUN);
            }
#pragma unroll
            for (int turn = 0; turn < TURNS; ++turn) {
                if (first + turn * THREADS >= runs) break;
                const u32 run = first + turn * THREADS + threadIdx.x;
                const QuantizedRun quantized = quantize_run<T>(floats[turn]);
                if (run >= runs) continue;
                ((Chunk<X_RUN>*)codes)[run] = quantized.codes;
                if (run % X_BLOCK_THREADS > 0) continue;
                scales[run / X_BLOCK_THREADS] = quantized.scale;
                if constexpr (Minimum::present) sums[run / X_BLOCK_THREADS] = quantized.sum;
            }
        }
        a.x.code = codes, a.x.scale = (u8*)scales, a.x.sum = (u8*)sums;
        __syncthreads();
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) matmul_decode(Arguments a) {
    const int slice = uniform_warp();
    const int g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
    // Blocks that share weights are neighbours, so that those are read from memory once.
    const u32 tiles = ceil_div(a.n, TILE_ROWS);
    const u32 token_groups = ceil_div(a.m, TOKEN_TILES * TILE_TOKENS);
    const i64 first_token = i64(blockIdx.x % token_groups) * (TOKEN_TILES * TILE_TOKENS);
    // The last block moves back to end at the last tile, and tokens past M repeat the last one.
    // Loads then need no mask, and what is computed twice is stored once.
    const u32 own_tile = blockIdx.x / token_groups * ROW_TILES;
    const u32 first_tile = smaller(own_tile, tiles - ROW_TILES);
    const auto token_of = [&](int j) {
        return smaller(first_token + j * TILE_TOKENS + g, a.m - 1);
    };
    const u32 start = slice_start(a, slice), end = slice_start(a, slice + 1);

    WarpMemory& own = ((WarpMemory*)shared)[slice];
    // Whether a turn that starts at `column` has this step. X_WHOLE says that K is whole turns.
    const auto has_step = [&](u32 column, int step) {
        return step == 0 || X_WHOLE || column + step * STEP_ELEMS < end;
    };
    const auto fetch = [&](int stage, u32 column) {
#pragma unroll
        for (int step = 0; step < TURN_STEPS; ++step) {
            if (column < end && has_step(column, step))
                fetch_weights(own.ring[stage][step], a, column + step * STEP_ELEMS, first_tile,
                              tiles);
        }
        close_copy_group();
    };
    TokenStep next_x[TURN_STEPS][TOKEN_TILES];
    const auto load_x = [&](u32 column) {
#pragma unroll
        for (int i = 0; i < TURN_STEPS * TOKEN_TILES; ++i) {
            const int step = i / TOKEN_TILES, j = i % TOKEN_TILES;
            if (column >= end) continue;
            if constexpr (X_IN_FRAGMENTS)
                next_x[step][j].load_fragment(a, column + step * STEP_ELEMS,
                                              first_token / TILE_TOKENS + j);
            else
                next_x[step][j].load(a, column + step * STEP_ELEMS, token_of(j));
        }
    };

    // The weights do not come from the kernel that quantizes x, so they can start before it ends.
#pragma unroll
    for (int stage = 0; stage < STAGES - 1; ++stage) fetch(stage, start + stage * TURN_ELEMS);
    wait_for_previous_kernel();
    quantize_x<X>(a);
    load_x(start);

    Total totals[ROW_TILES][TOKEN_TILES][4] = {};
    int stage = 0, spare = STAGES - 1;
#pragma unroll 1
    for (u32 column = start; column < end; column += TURN_ELEMS) {
        // After this, every lane's copies of this stage have arrived, and the last stage is read.
        wait_for_copies<STAGES - 2>();
        __syncwarp();
        if constexpr (!WHOLE_ROW) {
            // All loads come before all stores, which the compiler must assume may alias them.
            constexpr int STEP_FACTORS = ROW_TILES * PARTS;
            Factors mine[TURN_STEPS * STEP_FACTORS];
#pragma unroll
            for (int i = 0; i < TURN_STEPS * STEP_FACTORS; ++i) {
                const int step = i / STEP_FACTORS;
                mine[i] = own_factors(a, own.ring[stage][step], i64(first_tile) * TILE_ROWS,
                                      column + step * STEP_ELEMS, i / PARTS % ROW_TILES, i % PARTS);
            }
#pragma unroll
            for (int i = 0; i < TURN_STEPS * STEP_FACTORS; ++i)
                own.factors[i / STEP_FACTORS][i / PARTS % ROW_TILES][g][t / 2][i % PARTS]
                    .half[t % 2] = mine[i];
        }
        Tokens x[TURN_STEPS][TOKEN_TILES];
#pragma unroll
        for (int i = 0; i < TURN_STEPS * TOKEN_TILES; ++i)
            x[i / TOKEN_TILES][i % TOKEN_TILES].set(next_x[i / TOKEN_TILES][i % TOKEN_TILES]);
        load_x(column + TURN_ELEMS);
        fetch(spare, column + (STAGES - 1) * TURN_ELEMS);
        __syncwarp();
#pragma unroll
        for (int step = 0; step < TURN_STEPS; ++step) {
#pragma unroll
            for (int tile = 0; tile < ROW_TILES; ++tile)
                if (has_step(column, step))
                    add_step(totals[tile],
                             Weights{own.ring[stage][step] + tile * TILE_K_TILE_BYTES},
                             own.factors[step][tile], x[step]);
        }
        spare = stage;
        stage = stage + 1 == STAGES ? 0 : stage + 1;
    }

    let_next_kernel_start();
    Sums& sums = *(Sums*)shared;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 4 * ROW_TILES * TOKEN_TILES; ++i) {
        const int tile = i / 4 % ROW_TILES, j = i / 4 / ROW_TILES, half = i % 4 / 2;
        const int token = j * TILE_TOKENS + 2 * t + i % 2;
        sums[slice][token][tile * TILE_ROWS + half * HALF_TILE + g] = totals[tile][j][i % 4];
    }
    __syncthreads();
    const int outputs = valid_items(first_token, a.m, TOKEN_TILES * TILE_TOKENS) * ROWS;
#pragma unroll
    for (int first = 0; first < TOKEN_TILES * TILE_TOKENS * ROWS; first += THREADS) {
        const int token = (first + threadIdx.x) / ROWS, in_block = (first + threadIdx.x) % ROWS;
        const i64 row = i64(first_tile) * TILE_ROWS + in_block;
        if (first + threadIdx.x >= outputs || row < i64(own_tile) * TILE_ROWS || row >= a.n)
            continue;
        if constexpr (UNADDED) {
#pragma unroll 1
            for (int s = 0; s < a.slices; ++s)
                store_result(a, first_token + token, row, sums[s][token][in_block], s);
        } else {
            Total total = 0;
#pragma unroll
            for (int s = 0; s < SLICES; ++s) total += sums[s][token][in_block];
            store_result(a, first_token + token, row, total);
        }
    }
}
