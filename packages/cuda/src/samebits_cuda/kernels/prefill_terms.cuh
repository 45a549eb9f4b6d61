// How a warpgroup of the prefill matmul gets from the ring's stages to the sums of a job.
//
// A term costs each result four float instructions, which is as long as its MMAs take. So the
// tokens go in halves: the first is scaled while the second is multiplied. The terms, the slice's
// sums and the totals all stay in registers, since shared memory is nearly as busy as the
// schedulers.
//
// Every product and sum of floats here is a step of the spec. None may be fused or reordered.
#pragma once
#include "stages.cuh"
#include "unpacking.cuh"

// A thread's sums: [8 tokens][row half][token 2t or 2t + 1].
constexpr int SUMS = TOKENS / 2, HALF_SUMS = SUMS / 2;
constexpr int TERM_DOTS = WHOLE_ROW ? 2 : X_BLOCK_ELEMS / 32;
constexpr int PARTS = TERMS_PER_BLOCK;

// The left operands of the TERM_DOTS dots from `first` on: in registers or, if EXPANDED, where they
// lie.
struct TermCodes {
    WeightOctets octets[TERM_DOTS];
    u64 places[TERM_DOTS];
    int first;
    u32 x_tile;

    DEVICE TermCodes(const u8* stage, int tile, int first_dot, int part)
        : first(first_dot), x_tile(chunk_of(stage)) {
#pragma unroll
        for (int i = 0; i < TERM_DOTS; ++i) {
            const int dot = first + i;
            const u8* k_tile = stage + CODES_AT + dot / 2 * ROW_TILES * STAGED_K_TILE_BYTES;
            if constexpr (EXPANDED) {
                const int offset =
                    CODES_AT + dot / 2 * ROW_TILES * STAGED_K_TILE_BYTES + dot % 2 * 32 * HALF_TILE;
                places[i] =
                    plain_units(x_tile + tile / 4 * (4 * STAGED_K_TILE_BYTES / 16) + offset / 16);
            } else {
                const u32 zero_points[2] = {
                    staged_value<ZeroPoint>(stage + ZERO_POINT_AT, tile, 32 * first, 0) &
                        LARGEST_CODE,
                    staged_value<ZeroPoint>(stage + ZERO_POINT_AT, tile, 32 * first, 1) &
                        LARGEST_CODE};
                KTileCodes(k_tile + tile * STAGED_K_TILE_BYTES)
                    .unpack(octets[i], dot % 2, zero_points);
                keep_part(octets[i], part);
            }
        }
#pragma unroll
        for (int i = 0; i < TERM_DOTS && !EXPANDED; ++i) pin(octets[i]);
    }

    // For the x tile's tokens from `token` on.
    template <int COUNT> DEVICE void start_dots(int (&dots)[COUNT], int token, bool adds) const {
        open_mma_group();
#pragma unroll
        for (int i = 0; i < TERM_DOTS; ++i) {
            const u64 x = swizzled_rows(x_tile + token * X_TILE_ELEMS / 16 + 2 * (first + i));
            if constexpr (EXPANDED)
                start_mma(dots, places[i], x, adds || i > 0);
            else
                start_mma(dots, octets[i], x, adds || i > 0);
        }
        close_mma_group();
    }
};

// The factors of the lane's rows g and g + 8 in one term.
struct RowFactors {
    float dw[2], mw[2];

    u32 scale[2], minimum[2];  // As stored. They may serve a whole stage.

    // Moves on to a column of the stage.
    DEVICE void load(const Arguments& a, const u8* stage, int tile, i64 row, u32 stage_column,
                     int column) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            if (column % larger(Scale::elems, 1) == 0) {
                scale[half] = staged_value<Scale>(stage + SCALE_AT, tile, column, half);
                minimum[half] = staged_value<Minimum>(stage + MINIMUM_AT, tile, column, half);
            }
            dw[half] = weight_factor(
                block_scale(a, scale[half], row + half * HALF_TILE, stage_column + column),
                staged_value<SubScale>(stage + SUB_SCALE_AT, tile, column, half));
            mw[half] = weight_minimum(
                minimum[half],
                staged_value<SubMinimum>(stage + SUB_MINIMUM_AT, tile, column, half));
        }
    }
};

// matmul.term and matmul.minimum, for one half of the tokens. `term` is where the term's dx start.
DEVICE void add_term(float (&sums)[SUMS], int (&dots)[HALF_SUMS], const RowFactors& w,
                     const u8* term, int which) {
    const auto* factors = (const Chunk<16>*)term + which * HALF_SUMS / 2 + threadIdx.x % 4;
    pin(dots);
#pragma unroll
    for (int first = 0; first < HALF_SUMS; first += 8) {
        const auto dx = factors[first / 2];
        const auto x_sum = Minimum::present ? factors[(SUMS_AT - DX_AT) / 16 + first / 2] : dx;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            const int half = i / 2 % 2, token = i / 4 * 2 + i % 2;
            float value = float(dots[first + i]) * (w.dw[half] * __uint_as_float(dx.word[token]));
            if constexpr (Minimum::present)
                value -= w.mw[half] * __uint_as_float(x_sum.word[token]);
            sums[which * HALF_SUMS + first + i] += value;
        }
    }
}

// The terms of one stage, in order.
DEVICE void add_stage(float (&sums)[SUMS], const Arguments& a, const u8* stage, int tile, i64 row,
                      u32 column) {
    RowFactors rows;
#pragma unroll
    for (int step = 0; step < X_TILE_TERMS * PARTS; ++step) {
        const u8* term = stage + DX_AT + step / PARTS * TOKENS * sizeof(float);
        const TermCodes codes(stage, tile, step / PARTS * TERM_DOTS, step % PARTS);
        rows.load(a, stage, tile, row, column, step * (X_BLOCK_ELEMS / PARTS));
        int dots[2][HALF_SUMS];
        if constexpr (EXPANDED) {
            // Halves would read the weights from shared memory twice, which costs more than they
            // gain.
            codes.start_dots((int (&)[SUMS])dots, 0, false);
            wait_for_mmas<0>();
        } else {
            codes.start_dots(dots[0], 0, false);
            codes.start_dots(dots[1], TOKENS / 2, false);
            wait_for_mmas<1>();
        }
        add_term(sums, dots[0], rows, term, 0);
        wait_for_mmas<0>();
        add_term(sums, dots[1], rows, term, 1);
    }
}

// Every thread arrives for its own reads. One for its warp would do, but compute-sanitizer's
// racecheck cannot follow that.
DEVICE void release(Ring& ring, u32 stage) { ring.emptied[stage].arrive(); }

// The stages from `column` to `end`, which are at least one.
DEVICE void add_slice(float (&sums)[SUMS], Ring& ring, Turn& turn, const Arguments& a, int tile,
                      i64 row, u32& column, u32 end) {
#pragma unroll 1
    do {
        ring.filled[turn.stage].wait(turn.parity);
        add_stage(sums, a, ring.stages[turn.stage], tile, row, column);
        release(ring, turn.stage);
        turn.advance();
    } while ((column += X_TILE_ELEMS) < end);
}

// matmul.order. An empty slice would add +0, which changes nothing.
DEVICE void multiply(float (&totals)[SUMS], Ring& ring, Turn& turn, const Arguments& a, int tile,
                     i64 row) {
#pragma unroll
    for (int i = 0; i < SUMS; ++i) totals[i] = 0.0f;
#pragma unroll 1
    for (u32 next_slice = 1, column = 0; next_slice <= SLICES; ++next_slice) {
        const u32 end = slice_start(a, next_slice);
        if (column >= end) continue;
        float sums[SUMS] = {};
        add_slice(sums, ring, turn, a, tile, row, column, end);
#pragma unroll
        for (int i = 0; i < SUMS; ++i) totals[i] += sums[i];
    }
}

// matmul.whole_row. The one integer sum goes on, so one K tile's codes load while the other's MMAs
// run.
DEVICE void multiply(int (&sums)[SUMS], Ring& ring, Turn& turn, const Arguments& a, int tile, i64) {
    u32 last_stage = 0;
#pragma unroll 1
    for (u32 column = 0; column < a.k; column += X_TILE_ELEMS, turn.advance()) {
        const u8* stage = ring.stages[turn.stage];
        ring.filled[turn.stage].wait(turn.parity);
#pragma unroll
        for (int k_tile = 0; k_tile < 2; ++k_tile) {
            TermCodes(stage, tile, 2 * k_tile, 0).start_dots(sums, 0, k_tile > 0 || column > 0);
            wait_for_mmas<1>();
            if (k_tile == 0 && column > 0) release(ring, last_stage);
        }
        last_stage = turn.stage;
    }
    wait_for_mmas<0>();
    pin(sums);
    release(ring, last_stage);
}
