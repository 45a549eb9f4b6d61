// From the sums of a packed weight to memory. A warpgroup transposes its results in shared
// memory, some tokens at a time, so that its stores fill whole cache lines.
#pragma once
#include "folded_jobs.cuh"

constexpr int WARPGROUPS = ROW_TILES / (4 * WARP_TILES);
constexpr int RESULT_BYTES = SPLIT ? 4 : sizeof(Out),
              LINE_BYTES = 4 * WARP_TILES * TILE_ROWS * RESULT_BYTES;
constexpr int PASS_TOKENS = smaller(TOKENS, 128 / RESULT_BYTES);

// A thread's sums for one tile of rows: [8 slots][row half][slot 2t or 2t + 1].
using Sums = int[TOKENS / 2];

// The lane's, for a group of 16 slots.
DEVICE Chunk<16> ratios_of(const u8* stage, int group) {
    return ((const Chunk<16>*)(stage + RATIOS_START))[4 * group + threadIdx.x % 4];
}

// Once a block is added: a group's sums, from units of its multiplier to those of the next.
DEVICE void rescale(Sums& sums, int group, const Chunk<16>& ratios) {
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[8 * group + i] *= ratios.word[i / 4 * 2 + i % 2];
}

struct StoreMemory {
    Chunk<16> results[PASS_TOKENS][LINE_BYTES / 16];  // Chunk c of token t is at c ^ t % 8.
    float2 steps[TOKENS / 2];
    int pairs[TOKENS];
};

// What a thread loads at the start of a job, so that the end waits for nothing.
struct JobTerms {
    static constexpr int SLOTS = ceil_div(TOKENS, WARPGROUP);
    RowTerms rows[WARP_TILES][2];
    float steps[SLOTS];
    int pairs[SLOTS];

    DEVICE JobTerms(const Arguments& a, const Job& job, int warp) {
#pragma unroll
        for (int i = 0; i < 2 * WARP_TILES; ++i)
            rows[i / 2][i % 2] = row_terms(
                a, job.expert, job.first_row(warp * WARP_TILES) + 8 * i + threadIdx.x % WARP / 4);
#pragma unroll
        for (int i = 0; i < SLOTS && !SPLIT; ++i) {
            const i64 slot =
                i64(job.x_tile) * TOKENS + (i * WARPGROUP + threadIdx.x % WARPGROUP) % TOKENS;
            steps[i] = a.steps[slot], pairs[i] = GROUPED ? a.pairs[slot] : 0;
        }
    }

    DEVICE void fold(FoldedCodes& codes, const u8* tile, int i) const {
        PackedTile(tile).fold(codes, {rows[i][0].factors.factor, rows[i][1].factors.factor});
    }
};

// A warp's results for 8 tokens by 8 rows, into one chunk of each token's line, or two.
DEVICE void stage_results(Chunk<16> (*lines)[LINE_BYTES / 16], u32 chunk, const int* sums,
                          float2 dx, RowTerms row) {
    const u32 g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
    if constexpr (RESULT_BYTES == 2) {
        const float y[2] = {scaled(sums[0], dx.x, row), scaled(sums[1], dx.y, row)};
        lines[g][chunk ^ g].word[t] = transposed(downcast_all<Out, 2>(y).word[0]);
    } else {
#pragma unroll
        for (int i = 0; i < 2; ++i)
            lines[2 * t + i][(chunk + g / 4) ^ (2 * t + i)].word[g % 4] =
                SPLIT ? sums[i] : result(sums[i], i ? dx.y : dx.x, row);
    }
}

DEVICE void store_job(const Sums (&sums)[WARP_TILES], const JobTerms& terms, StoreMemory& memory,
                      const Arguments& a, const Job& job, int warp) {
    constexpr int CHUNKS = LINE_BYTES / 16, CHUNK_ROWS = 16 / RESULT_BYTES;
    const u32 own = threadIdx.x % WARPGROUP;
    const auto wait_for_warpgroup = [&] { named_barrier<WARPGROUP>(1 + warp / 4); };
    wait_for_warpgroup();
#pragma unroll
    for (int i = 0; i < JobTerms::SLOTS && !SPLIT && own < TOKENS; ++i) {
        ((float*)memory.steps)[i * WARPGROUP + own] = terms.steps[i];
        if (GROUPED) memory.pairs[i * WARPGROUP + own] = terms.pairs[i];
    }
    const i64 pitch = SPLIT ? a.row_tiles() * TILE_ROWS : a.n,
              first_slot = i64(job.x_tile) * TOKENS;
    const i64 row = job.first_row(warp / 4 * 4 * WARP_TILES) + own % CHUNKS * CHUNK_ROWS;
    const int valid = valid_items(row, pitch, CHUNK_ROWS) * RESULT_BYTES,
              slots = valid_items(first_slot, a.m, TOKENS);
    u8* out =
        (SPLIT ? (u8*)(a.partial_sums + job.split * a.m * pitch) : a.out) + row * RESULT_BYTES;
#pragma unroll
    for (int first = 0; first < TOKENS; first += PASS_TOKENS) {
        if (first > 0 || !SPLIT) wait_for_warpgroup();
        // These come first: the compiler would not move one past a store.
        float2 steps[PASS_TOKENS / 8];
#pragma unroll
        for (int group = 0; group < PASS_TOKENS / 8; ++group)
            steps[group] = memory.steps[first / 2 + 4 * group + own % 4];
#pragma unroll
        for (int turn = 0; turn < PASS_TOKENS / 8 * WARP_TILES * 2; ++turn) {
            const int group = turn / (2 * WARP_TILES), tile = turn / 2 % WARP_TILES,
                      half = turn % 2;
            stage_results(memory.results + 8 * group,
                          ((warp % 4 * WARP_TILES + tile) * TILE_ROWS + 8 * half) / CHUNK_ROWS,
                          &sums[tile][first / 2 + 4 * group + 2 * half], steps[group],
                          terms.rows[tile][half]);
        }
        wait_for_warpgroup();
#pragma unroll
        for (int turn = 0; turn < PASS_TOKENS * CHUNKS / WARPGROUP; ++turn) {
            const int token = turn * (WARPGROUP / CHUNKS) + own / CHUNKS, slot = first + token;
            const Chunk<16> chunk = memory.results[token][own % CHUNKS ^ token % 8];
            const i64 line = GROUPED ? memory.pairs[slot] : first_slot + slot;
            if (GROUPED ? line >= 0 : slot < slots)
                store_chunk<16, 16, ALIGNED || SPLIT>(out + line * pitch * RESULT_BYTES, chunk,
                                                      valid);
        }
    }
}
