// Ends a folded matmul whose K was split. A thread adds the partial sums of four results.
#include "folded_result.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) add_splits(const Arguments a) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    const u32 row_threads = a.row_tiles() * (TILE_ROWS / 4);
    const i64 token = quotient(thread_index(), row_threads),
              row = 4 * (thread_index() - token * row_threads);
    if (token >= a.m || row >= a.n) return;
    RowTerms rows[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) rows[i] = row_terms(a, 0, row + i);
    const float step = a.steps[token];
    int sums[4] = {};
    const auto* part = (const Chunk<16>*)a.partial_sums + thread_index();
#pragma unroll 4
    for (u32 k_tile = 0; k_tile < a.k_tiles; k_tile += a.split_k_tiles, part += a.m * row_threads) {
        const Chunk<16> own = *part;
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[i] += own.word[i];
    }
    Chunk<4 * sizeof(Out)> results{};
#pragma unroll
    for (int i = 0; i < 4; ++i) results.put<8 * sizeof(Out)>(i, result(sums[i], step, rows[i]));
    store_chunk(a.out + (token * a.n + row) * sizeof(Out), results,
                valid_items(row, a.n, 4) * sizeof(Out));
}
