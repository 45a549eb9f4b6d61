// How a warpgroup of the wide matmul gets from the ring's stages to the sums of a job.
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
constexpr int TERM_DOTS = WHOLE_ROW ? 2 : X_BLOCK_ELEMS / 32, TERM_SLABS = ceil_div(TERM_DOTS, 2);
constexpr int PARTS = TERMS_PER_BLOCK;

// A lane's codes for the TERM_DOTS dots from `first` on.
struct TermCodes {
    SlabCodes slabs[TERM_SLABS];
    u32 zero_points[2];
    int first;

    DEVICE TermCodes(const u8* stage, int tile, int first_dot) : first(first_dot) {
#pragma unroll
        for (int i = 0; i < TERM_SLABS; ++i)
            slabs[i] = SlabCodes(stage + CODES_AT +
                                 ((first / 2 + i) * ROW_TILES + tile) * TILE_SLAB_BYTES);
#pragma unroll
        for (int half = 0; half < 2; ++half)
            zero_points[half] =
                staged_value<ZeroPoint>(stage + ZERO_POINT_AT, tile, 32 * first, half) &
                LARGEST_CODE;
    }

    DEVICE void unpack(WeightOctets (&octets)[TERM_DOTS], int part) const {
#pragma unroll
        for (int i = 0; i < TERM_DOTS; ++i) {
            slabs[i / 2].unpack(octets[i], (first + i) % 2, zero_points);
            keep_part(octets[i], part);
            pin(octets[i]);
        }
    }
};

// `tokens` are the first one's codes in a panel.
template <int COUNT>
DEVICE void start_dots(int (&dots)[COUNT], const WeightOctets (&octets)[TERM_DOTS],
                       const u8* tokens, int first, bool adds) {
    open_mma_group();
#pragma unroll
    for (int i = 0; i < TERM_DOTS; ++i)
        start_mma(dots, octets[i], swizzled_rows(tokens) + 2 * (first + i), adds || i > 0);
    close_mma_group();
}

// The factors of the lane's rows g and g + 8 in one term.
struct RowFactors {
    float dw[2], mw[2];

    DEVICE RowFactors(const Arguments& a, const u8* stage, int tile, i64 row, u32 stage_column,
                      int column) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const u32 scale = staged_value<Scale>(stage + SCALE_AT, tile, column, half);
            dw[half] =
                weight_factor(block_scale(a, scale, row + half * HALF_TILE, stage_column + column),
                              staged_value<SubScale>(stage + SUB_SCALE_AT, tile, column, half));
            mw[half] = weight_minimum(
                staged_value<Minimum>(stage + MINIMUM_AT, tile, column, half),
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
#pragma unroll
    for (int step = 0; step < PANEL_TERMS * PARTS; ++step) {
        const u8* term = stage + DX_AT + step / PARTS * TOKENS * sizeof(float);
        const int first = step / PARTS * TERM_DOTS;
        WeightOctets octets[TERM_DOTS];
        TermCodes(stage, tile, first).unpack(octets, step % PARTS);
        const RowFactors rows(a, stage, tile, row, column, step * (X_BLOCK_ELEMS / PARTS));
        int dots[2][HALF_SUMS];
        if (TURNS) asm volatile("bar.sync %0, 256;" ::"r"(1 + tile / 4) : "memory");
        start_dots(dots[0], octets, stage, first, false);
        start_dots(dots[1], octets, stage + TOKENS / 2 * PANEL_ELEMS, first, false);
        if (TURNS == 1) asm volatile("bar.arrive %0, 256;" ::"r"(2 - tile / 4) : "memory");
        wait_for_mmas<1>();
        if (TURNS == 2) asm volatile("bar.arrive %0, 256;" ::"r"(2 - tile / 4) : "memory");
        add_term(sums, dots[0], rows, term, 0);
        wait_for_mmas<0>();
        add_term(sums, dots[1], rows, term, 1);
    }
}

DEVICE void release(Ring& ring, u32 stage) {
    __syncwarp();
    if (threadIdx.x % WARP == 0) ring.emptied[stage].arrive();
}

// matmul.order. An empty slice would add +0, which changes nothing.
DEVICE void multiply(float (&totals)[SUMS], Ring& ring, Turn& turn, const Arguments& a, int tile,
                     i64 row) {
    const u32 k = a.k, units = ceil_div(k, UNIT_ELEMS);
#pragma unroll
    for (int i = 0; i < SUMS; ++i) totals[i] = 0.0f;
#pragma unroll 1
    for (u32 next_slice = 1, column = 0; next_slice <= SLICES; ++next_slice) {
        const u32 end = smaller(next_slice * units / SLICES * UNIT_ELEMS, k);
        if (column >= end) continue;
        float sums[SUMS] = {};
#pragma unroll 1
        do {
            ring.filled[turn.stage].wait(turn.parity);
            add_stage(sums, a, ring.stages[turn.stage], tile, row, column);
            release(ring, turn.stage);
            turn.advance();
        } while ((column += PANEL_ELEMS) < end);
#pragma unroll
        for (int i = 0; i < SUMS; ++i) totals[i] += sums[i];
    }
}

// matmul.whole_row. The one integer sum goes on, so one slab's codes load while the other's MMAs
// run.
DEVICE void multiply(int (&sums)[SUMS], Ring& ring, Turn& turn, const Arguments& a, int tile, i64) {
    u32 last_stage = 0;
#pragma unroll 1
    for (u32 column = 0; column < a.k; column += PANEL_ELEMS, turn.advance()) {
        const u8* stage = ring.stages[turn.stage];
        ring.filled[turn.stage].wait(turn.parity);
#pragma unroll
        for (int slab = 0; slab < 2; ++slab) {
            WeightOctets octets[TERM_DOTS];
            TermCodes(stage, tile, 2 * slab).unpack(octets, 0);
            start_dots(sums, octets, stage, 2 * slab, slab > 0 || column > 0);
            wait_for_mmas<1>();
            if (slab == 0 && column > 0) release(ring, last_stage);
        }
        last_stage = turn.stage;
    }
    wait_for_mmas<0>();
    pin(sums);
    release(ring, last_stage);
}
