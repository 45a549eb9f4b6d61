// What the two kernels for an expanded weight share. A stage of shared memory has one K tile of a
// job's rows, and then that of its x.
#pragma once
#include "expanded_tiles.cuh"
#include "folded_jobs.cuh"

constexpr int ROWS = ROW_TILES * TILE_ROWS, X_START = ROW_TILES * TILE_BYTES;
static_assert(ROWS % LINE_GROUP == 0 && !GROUPED && !SPLIT);

// A block's ratios (folded_x_tiles.cuh) for the lane's two slots among the 16 from `first` on.
struct Ratios {
    u32 of[2];

    DEVICE Ratios(const u8* stage, int first) {
        const u32* all = (const u32*)(stage + X_START + RATIOS_START) + first;
#pragma unroll
        for (int half = 0; half < 2; ++half)
            of[half] = all[place_of_token(8 * half + threadIdx.x % WARP / 4)];
    }

    // Once a block is added, this takes the sums from units of its multiplier to those of the next.
    template <int COUNT> DEVICE void rescale(int (&sums)[COUNT]) const {
#pragma unroll
        for (int i = 0; i < COUNT; ++i) sums[i] *= of[i / 2 % 2];
    }
};

// A job's RowTerms, of which a lane loads only those that its type of result needs.
struct alignas(16) JobRows {
    float factors[ROWS], steps[ROWS], biases[ROWS];

    DEVICE void set(int row, RowTerms terms) {
        if (same<Out, int>) factors[row] = terms.factors.factor;
        if (!same<Out, int>) steps[row] = terms.factors.step;
        if (!same<Bias, Absent>) biases[row] = terms.bias;
    }
    DEVICE RowTerms operator[](int row) const { return {{factors[row], steps[row]}, biases[row]}; }
};

// The lane's two tokens among the 16 from a job's slot `first` on.
struct LaneTokens {
    i64 token;
    float steps[2];

    DEVICE void load(const Arguments& a, const Job& job, int first) {
        token = i64(job.x_tile) * TOKENS + first + threadIdx.x % WARP / 4;
        steps[0] = a.steps[token], steps[1] = a.steps[token + 8];
    }

    // Stores their results for the job's rows from `first` on, straight from the registers.
    template <int COUNT>
    DEVICE void store(const int (&sums)[COUNT], const JobRows& rows, const Arguments& a,
                      const Job& job, int first) const {
        const int own = first + threadIdx.x % 4 * LANE_ROWS;
        const int left = valid_items(job.first_row(0), a.n, ROWS) - own;
        u8* out = a.out + (token * a.n + job.first_row(0) + own) * sizeof(Out);
        const int valid[2] = {token < a.m ? left : 0, token + 8 < a.m ? left : 0};
#pragma unroll
        for (int row = 0; row < 2 * COUNT; row += LINE_GROUP) {
            RowTerms terms[LANE_ROWS];
#pragma unroll
            for (int i = 0; i < LANE_ROWS; ++i) terms[i] = rows[own + row + i];
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                Chunk<LANE_ROWS * sizeof(Out)> results;
                float y[LANE_ROWS];
#pragma unroll
                for (int i = 0; i < LANE_ROWS; ++i) {
                    const int sum = sums[row / 2 + i / 2 * 4 + 2 * half + i % 2];
                    if constexpr (sizeof(Out) == 4)
                        results.word[i] = result(sum, steps[half], terms[i]);
                    y[i] = scaled(sum, steps[half], terms[i]);
                }
                if constexpr (sizeof(Out) == 2) results = downcast_all<Out, LANE_ROWS>(y);
                store_chunk(out + (8 * half * a.n + row) * sizeof(Out), results,
                            (valid[half] - row) * int(sizeof(Out)));
            }
        }
    }
};
