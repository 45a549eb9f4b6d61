// The decode matmul's weights for one step of K: how they reach shared memory, and how a lane reads
// them.
//
// They go through shared memory because only asynchronous copies can be awaited by age. Waiting for
// a plain load also waits for the newer ones, which leaves memory idle during the arithmetic.
#pragma once
#include "dots.cuh"
#include "product.cuh"
#include "fragments.cuh"

// Where a sub-block is half a block of x, each of a step's terms has two parts (matmul.overlap).
constexpr int PARTS = TERMS_PER_BLOCK;

// Where each buffer's share of a stage starts.
constexpr int K_TILE_BYTES = ROW_TILES * TILE_K_TILE_BYTES, SCALE_AT = STEP_K_TILES * K_TILE_BYTES;
constexpr int SUB_SCALE_AT = SCALE_AT + ROW_TILES * TILE_BYTES<Scale>;
constexpr int MINIMUM_AT = SUB_SCALE_AT + ROW_TILES * TILE_BYTES<SubScale>;
constexpr int SUB_MINIMUM_AT = MINIMUM_AT + ROW_TILES * TILE_BYTES<Minimum>;
constexpr int ZERO_POINT_AT = SUB_MINIMUM_AT + ROW_TILES * TILE_BYTES<SubMinimum>;
constexpr int STAGE_BYTES = ZERO_POINT_AT + ROW_TILES * TILE_BYTES<ZeroPoint>;

// The block's tiles are adjacent in every buffer: `tile` counts them from the buffer's start.
template <int BYTES_PER_TILE> DEVICE void fetch_tiles(u8* to, const u8* buffer, u64 tile) {
    constexpr int BYTES = ROW_TILES * BYTES_PER_TILE;
    const int offset = threadIdx.x % WARP * 16;
    const u8* from = buffer + tile * BYTES_PER_TILE + offset;
#pragma unroll
    for (int first = 0; first < BYTES; first += 16 * WARP) {
        if (first + 16 * WARP <= BYTES || first + offset < BYTES)
            start_copy(to + offset + first, from + first);
    }
}

template <class F>
DEVICE void fetch_field(u8* to, const u8* buffer, u32 column, u32 first_tile, u32 tiles) {
    if constexpr (TILE_BYTES<F> > 0) {
        const u32 position = column / (F::elems * K_TILE_VALUES<F>);
        fetch_tiles<TILE_BYTES<F>>(to, buffer, u64(position) * tiles + first_tile);
    }
}

DEVICE void fetch_weights(u8* stage, const Arguments& a, u32 column, u32 first_tile, u32 tiles) {
    const Buffers& w = a.weight;
#pragma unroll
    for (int i = 0; i < STEP_K_TILES; ++i) {
        // A step's second K tile may lie past K. Its first then stands in, to meet zeros of x.
        const u32 k_tile = column / K_TILE_ELEMS + (i > 0 && column + K_TILE_ELEMS < a.k);
        fetch_tiles<TILE_K_TILE_BYTES>(stage + i * K_TILE_BYTES, w.code,
                                       u64(k_tile) * tiles + first_tile);
    }
    fetch_field<Scale>(stage + SCALE_AT, w.scale, column, first_tile, tiles);
    fetch_field<SubScale>(stage + SUB_SCALE_AT, w.sub_scale, column, first_tile, tiles);
    fetch_field<Minimum>(stage + MINIMUM_AT, w.minimum, column, first_tile, tiles);
    fetch_field<SubMinimum>(stage + SUB_MINIMUM_AT, w.sub_minimum, column, first_tile, tiles);
    fetch_field<ZeroPoint>(stage + ZERO_POINT_AT, w.zero_point, column, first_tile, tiles);
}

// Of one row in one term. The four lanes 4g + t all need those of rows g and g + 8, so each works
// out one, for row half t % 2 and term t / 2, and they exchange them through shared memory.
struct alignas(8) Factors {
    float dw;
    union {
        float mw;
        int minus_zero_point;
    };
};
struct alignas(16) RowPair {
    Factors half[2];
};
using TileFactors = RowPair[HALF_TILE][2][PARTS];

template <class F> DEVICE u32 own_value(const u8* values, int tile, int part = 0) {
    if constexpr (TILE_BYTES<F> == 0) return 0;
    const int lane = threadIdx.x % WARP;
    const int pair = K_TILE_VALUES<F> == 4 ? lane / 2 * 2 + part : lane / (4 / K_TILE_VALUES<F>);
    const int index = 2 * pair + lane % 2;
    return load_bits<typename F::Value>(values + tile * TILE_BYTES<F>, index);
}

// `first_row` and `column` are the stage's.
DEVICE Factors own_factors(const Arguments& a, const u8* stage, i64 first_row, u32 column, int tile,
                           int part) {
    static_assert(!Minimum::present || !ZeroPoint::present);
    Factors f;
    const int lane = threadIdx.x % WARP;
    const i64 row = first_row + tile * TILE_ROWS + lane / 4 + lane % 2 * HALF_TILE;
    column += lane / 2 % STEP_TERMS * X_BLOCK_ELEMS;
    f.dw = weight_factor(block_scale(a, own_value<Scale>(stage + SCALE_AT, tile), row, column),
                         own_value<SubScale>(stage + SUB_SCALE_AT, tile, part));
    if constexpr (Minimum::present) {
        f.mw = weight_minimum(own_value<Minimum>(stage + MINIMUM_AT, tile),
                              own_value<SubMinimum>(stage + SUB_MINIMUM_AT, tile));
    } else {
        f.minus_zero_point = -int(own_value<ZeroPoint>(stage + ZERO_POINT_AT, tile) & LARGEST_CODE);
    }
    return f;
}
