// matmul, for every format (spec/operations/matmul.yaml).
//
// A thread block takes ROW_TILES tiles of the weight and TOKEN_TILES times 8 tokens. Each of its
// warps takes one slice of K, and the slices meet in shared memory, where they are added in order.
// Weights go straight from memory into MMA operands. As soon as a tile's registers are used, they
// are asked for again, AHEAD steps further on, so loads are always in flight.
//
// Every product and sum of floats here is a step of the spec. None may be fused or reordered.
#include "operands.cuh"

static_assert(THREADS == SLICES * WARP && UNIT_ELEMS % STEP_ELEMS == 0);

constexpr int ROWS = ROW_TILES * TILE_ROWS;

template <bool INTEGER> struct SumOf { using Type = float; };
template <> struct SumOf<true> { using Type = int; };
using Total = SumOf<WHOLE_ROW>::Type;

// matmul.whole_row: the one integer sum goes on.
DEVICE void add_step(int (&totals)[TOKEN_TILES][4], const WeightStep& w, const Tokens (&x)[TOKEN_TILES]) {
#pragma unroll
    for (int dot = 0; dot < STEP_DOTS; ++dot) {
        WeightOctets octets;
        w.unpack(octets, dot);
#pragma unroll
        for (int j = 0; j < TOKEN_TILES; ++j) add_dots(totals[j], octets, x[j].octets[dot]);
    }
}

// matmul.term and matmul.minimum, for each term of the step in order.
DEVICE void add_step(float (&totals)[TOKEN_TILES][4], const WeightStep& w, const Tokens (&x)[TOKEN_TILES]) {
    constexpr int TERM_DOTS = STEP_DOTS / STEP_TERMS;
#pragma unroll
    for (int term = 0; term < STEP_TERMS; ++term) {
        // A sum that starts at the rounder's bits ends as the float ROUNDER + sum, since it stays
        // below 2^22. One exact subtraction then converts it.
        int dots[TOKEN_TILES][4];
#pragma unroll
        for (int i = 0; i < 4 * TOKEN_TILES; ++i) {
            dots[i / 4][i % 4] = ROUNDER_BITS;
            if constexpr (ZeroPoint::present) {
                const int zero_point = w.zero_point.get(term, i % 4 / 2) & LARGEST_CODE;
                dots[i / 4][i % 4] += -zero_point * x[i / 4].code_sum[term][i % 2];
            }
        }
#pragma unroll
        for (int dot = term * TERM_DOTS; dot < (term + 1) * TERM_DOTS; ++dot) {
            WeightOctets octets;
            w.unpack(octets, dot);
#pragma unroll
            for (int j = 0; j < TOKEN_TILES; ++j) add_dots(dots[j], octets, x[j].octets[dot]);
        }
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const float dw = weight_factor(w.scale.get(term, half), w.sub_scale.get(term, half));
            // An infinite minimum reads as NaN; the scale floor is below every f16.
            static_assert(!Minimum::present || same<Minimum::Value, F16>);
            float mw = nan_unless_finite(widen<F16>(w.minimum.get(term, half)));
            if constexpr (SubMinimum::present) mw *= widen<u8>(w.sub_minimum.get(term, half));
#pragma unroll
            for (int i = 0; i < 2 * TOKEN_TILES; ++i) {
                const int j = i / 2, token = i % 2;
                const float dot = __int_as_float(dots[j][2 * half + token]) - ROUNDER;
                float value = dot * (dw * x[j].dx[term][token]);
                if constexpr (Minimum::present) value -= mw * x[j].sum[term][token];
                totals[j][2 * half + token] += value;
            }
        }
    }
}

// Until the kernel that quantizes x has ended, nothing may be read. L2 can be warmed, though.
DEVICE void prefetch_codes(const Arguments& a, u32 start, u32 end, u32 first_tile, u32 tiles) {
    constexpr int LINE_BYTES = 128, SLAB_LINES = ROW_TILES * TILE_SLAB_BYTES / LINE_BYTES;
    for (int line = threadIdx.x % WARP; line < PREFETCH_SLABS * SLAB_LINES; line += WARP) {
        const u32 column = start + line / SLAB_LINES * SLAB_ELEMS;
        const u64 slab = u64(column / SLAB_ELEMS) * tiles + first_tile;
        const u8* codes = a.weight.code + slab * TILE_SLAB_BYTES;
        if (column < end) prefetch_to_l2(codes + line % SLAB_LINES * LINE_BYTES);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) matmul(const Arguments a) {
    const int slice = threadIdx.x / WARP, g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
    // Blocks that share weights are neighbours, so that those are read from memory once.
    const u32 tiles = ceil_div(a.n, TILE_ROWS);
    const u32 token_groups = ceil_div(a.m, TOKEN_TILES * TILE_TOKENS);
    const i64 first_token = i64(blockIdx.x % token_groups) * (TOKEN_TILES * TILE_TOKENS);
    // The last block moves back to end at the last tile, and tokens past M repeat the last one.
    // Loads then need no mask, and what is computed twice is stored once.
    const u32 own_tile = blockIdx.x / token_groups * ROW_TILES;
    const u32 first_tile = smaller(own_tile, tiles - ROW_TILES);
    const auto token_of = [&](int j) { return smaller(first_token + j * TILE_TOKENS + g, a.m - 1); };
    const u32 start = slice_start(slice, a.k), end = slice_start(slice + 1, a.k);

    prefetch_codes(a, start, end, first_tile, tiles);
    wait_for_previous_kernel();

    WeightStep weights[AHEAD][ROW_TILES];
    TokenStep next_x[TOKEN_TILES];
#pragma unroll
    for (int j = 0; j < TOKEN_TILES; ++j) {
        if (start < end) next_x[j].load(a, start, token_of(j));
    }
#pragma unroll
    for (int i = 0; i < AHEAD * ROW_TILES; ++i) {
        const u32 column = start + i / ROW_TILES * STEP_ELEMS;
        if (column < end) weights[i / ROW_TILES][i % ROW_TILES].load(a, column, first_tile, tiles, i % ROW_TILES);
    }

    Total totals[ROW_TILES][TOKEN_TILES][4] = {};
#pragma unroll 1
    for (u32 turn = start; turn < end; turn += AHEAD * STEP_ELEMS) {
#pragma unroll
        for (int stage = 0; stage < AHEAD; ++stage) {
            const u32 column = turn + stage * STEP_ELEMS, later = column + AHEAD * STEP_ELEMS;
            if (column >= end) break;
            Tokens x[TOKEN_TILES];
#pragma unroll
            for (int j = 0; j < TOKEN_TILES; ++j) {
                x[j].set(next_x[j]);
                if (column + STEP_ELEMS < end) next_x[j].load(a, column + STEP_ELEMS, token_of(j));
            }
#pragma unroll
            for (int tile = 0; tile < ROW_TILES; ++tile) {
                add_step(totals[tile], weights[stage][tile], x);
                if (later < end) weights[stage][tile].load(a, later, first_tile, tiles, tile);
            }
        }
    }

    // 8 tokens at a time, to stay within static shared memory. The padding spreads a warp's stores
    // over all banks.
    __shared__ Total sums[SLICES][TILE_TOKENS][ROWS + 4];
#pragma unroll
    for (int j = 0; j < TOKEN_TILES; ++j) {
        if (j > 0) __syncthreads();
#pragma unroll
        for (int i = 0; i < 4 * ROW_TILES; ++i) {
            const int tile = i / 4, half = i % 4 / 2;
            sums[slice][2 * t + i % 2][tile * TILE_ROWS + half * HALF_TILE + g] = totals[tile][j][i % 4];
        }
        __syncthreads();
#pragma unroll
        for (int first = 0; first < TILE_TOKENS * ROWS; first += THREADS) {
            const int in_tile = (first + threadIdx.x) / ROWS, in_block = (first + threadIdx.x) % ROWS;
            const i64 token = first_token + j * TILE_TOKENS + in_tile;
            const i64 row = i64(first_tile) * TILE_ROWS + in_block;
            if (in_tile >= TILE_TOKENS || token >= a.m) continue;
            if (row < i64(own_tile) * TILE_ROWS || row >= a.n) continue;
            Total total = 0;
#pragma unroll
            for (int s = 0; s < SLICES; ++s) total += sums[s][in_tile][in_block];
            store_result(a, token, row, total);
        }
    }
}
