// The prefill matmul's ring of stages in shared memory: what a stage holds, and how it is filled.
//
// A stage is one tile of x, and the weights of ROW_TILES tiles in the same two K tiles.
#pragma once
#include "hopper.cuh"
#include "x_tiles.cuh"
#include "product.cuh"

constexpr int ROW_TILES = 4 * WARPGROUPS, ROWS = ROW_TILES * TILE_ROWS;

// If EXPANDED, the codes are those of expand_codes.cu, and their zero points are in them.
constexpr int STAGED_K_TILE_BYTES = EXPANDED ? TILE_ROWS * K_TILE_ELEMS : TILE_K_TILE_BYTES;

// A field whose values cover both K tiles is there once.
template <class F> constexpr int FIELD_K_TILES = F::elems > K_TILE_ELEMS ? 1 : 2;
template <class F> constexpr int FIELD_BYTES = FIELD_K_TILES<F> * ROW_TILES * TILE_BYTES<F>;

constexpr int CODES_AT = X_TILE_BYTES, SCALE_AT = CODES_AT + 2 * ROW_TILES * STAGED_K_TILE_BYTES;
constexpr int SUB_SCALE_AT = SCALE_AT + FIELD_BYTES<Scale>;
constexpr int MINIMUM_AT = SUB_SCALE_AT + FIELD_BYTES<SubScale>;
constexpr int SUB_MINIMUM_AT = MINIMUM_AT + FIELD_BYTES<Minimum>;
constexpr int ZERO_POINT_AT = SUB_MINIMUM_AT + FIELD_BYTES<SubMinimum>;
constexpr int FILLED_BYTES = ZERO_POINT_AT + (EXPANDED ? 0 : FIELD_BYTES<ZeroPoint>);
// The swizzle of an x tile starts at a multiple of 1024.
constexpr int STAGE_BYTES = ceil_div(FILLED_BYTES, 1024) * 1024;

struct Ring {
    u8 stages[STAGES][STAGE_BYTES];
    Barrier filled[STAGES], emptied[STAGES];
};

// The part of the result that a thread block works on.
struct Job {
    u32 token_tile, first_tile;
};

// Jobs that run at the same time share a group of GROUP_M tiles of tokens, which stays in L2.
DEVICE Job job_at(const Arguments& a, u32 index) {
    const u32 row_groups = ceil_div(a.n, ROWS),
              group_start = index / (GROUP_M * row_groups) * GROUP_M;
    const u32 group_tiles = smaller(u32(ceil_div(a.m, TOKENS)) - group_start, u32(GROUP_M));
    const u32 in_group = index - group_start * row_groups;
    return {group_start + in_group % group_tiles, in_group / group_tiles * ROW_TILES};
}

DEVICE u32 job_count(const Arguments& a) { return ceil_div(a.m, TOKENS) * ceil_div(a.n, ROWS); }

// Rows past N are left as they are, and their results are not stored. A K tile past K repeats the
// one before it, and meets zeros of x.
DEVICE void fetch_weights(u8* stage, Barrier& filled, const Arguments& a, Job job, u32 step) {
    const u32 tiles = ceil_div(a.n, TILE_ROWS),
              count = smaller(tiles - job.first_tile, u32(ROW_TILES));
    const u32 k_tiles[2] = {2 * step, smaller(2 * step + 1, u32(ceil_div(a.k, K_TILE_ELEMS)) - 1)};
    filled.arrive_expecting(X_TILE_BYTES + count * ((FILLED_BYTES - CODES_AT) / ROW_TILES));
    const auto fetch = [&](int at, const u8* buffer, int tile_bytes, int copies,
                           int k_tiles_per_value) {
#pragma unroll
        for (int i = 0; i < copies && tile_bytes > 0; ++i) {
            const u64 tile = u64(k_tiles[i] / k_tiles_per_value) * tiles + job.first_tile;
            start_bulk_copy(stage + at + i * ROW_TILES * tile_bytes, buffer + tile * tile_bytes,
                            count * tile_bytes, filled);
        }
    };
    const auto fetch_field = [&](int at, const u8* buffer, auto field) {
        using F = decltype(field);
        fetch(at, buffer, TILE_BYTES<F>, FIELD_K_TILES<F>, larger(F::elems / K_TILE_ELEMS, 1));
    };
    fetch(CODES_AT, a.weight.code, STAGED_K_TILE_BYTES, 2, 1);
    fetch_field(SCALE_AT, a.weight.scale, Scale{});
    fetch_field(SUB_SCALE_AT, a.weight.sub_scale, SubScale{});
    fetch_field(MINIMUM_AT, a.weight.minimum, Minimum{});
    fetch_field(SUB_MINIMUM_AT, a.weight.sub_minimum, SubMinimum{});
    if constexpr (!EXPANDED) fetch_field(ZERO_POINT_AT, a.weight.zero_point, ZeroPoint{});
}

// By one thread, for all the jobs of its thread block. The x tiles are in the place of x's codes.
DEVICE void fill_stages(Ring& ring, const Arguments& a) {
    const u32 steps = ceil_div(a.k, X_TILE_ELEMS);
    // Packed weights do not come from the kernel that makes the x tiles, so they can start before
    // it ends.
    u32 early = EXPANDED ? 0 : smaller(steps, u32(STAGES));
#pragma unroll 1
    for (u32 step = 0; step < early; ++step)
        fetch_weights(ring.stages[step], ring.filled[step], a, job_at(a, blockIdx.x), step);
    wait_for_previous_kernel();
    Turn turn;
    for (u32 index = blockIdx.x; index < job_count(a); index += gridDim.x, early = 0) {
        const Job job = job_at(a, index);
        const u8* x_tile = a.x.code + u64(job.token_tile) * steps * X_TILE_BYTES;
#pragma unroll 1
        for (u32 step = 0; step < steps; ++step, x_tile += X_TILE_BYTES, turn.advance()) {
            u8* stage = ring.stages[turn.stage];
            if (step >= early) {
                ring.emptied[turn.stage].wait(turn.parity ^ 1);
                fetch_weights(stage, ring.filled[turn.stage], a, job, step);
            }
            start_bulk_copy(stage, x_tile, X_TILE_BYTES, ring.filled[turn.stage]);
        }
    }
}

// The bits of field F at a column of the stage, for the lane's row g, or with `half` g + 8.
template <class F> DEVICE u32 staged_value(const u8* values, int tile, int column, int half) {
    if constexpr (TILE_BYTES<F> == 0) return 0;
    const int k_tile = FIELD_K_TILES<F> == 2 ? column / K_TILE_ELEMS : 0;
    const int pair =
        threadIdx.x % WARP / 4 * K_TILE_VALUES<F> + column % K_TILE_ELEMS / larger(F::elems, 1);
    return load_bits<typename F::Value>(values + (k_tile * ROW_TILES + tile) * TILE_BYTES<F>,
                                        2 * pair + half);
}
