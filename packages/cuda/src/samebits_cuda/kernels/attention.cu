// paged_attention. A thread block takes rows of one sequence and one head of its keys, 16 for each
// warp. It adds their tiles as it goes or, if SPLIT, takes one tile alone and leaves its terms to
// add_tiles.cu.
#include "attention_tile.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) attention(const Arguments a) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    // The later queries of a prompt have more keys, and so start first.
    const u32 block = gridDim.x - 1 - blockIdx.x, head = block % u32(a.key_heads),
              sharing = a.sharing;
    // The rows' first tiles differ by one at most.
    const u32 splits = SPLIT ? a.stored_tiles + 1 : 1, number = block / u32(a.key_heads);
    const Job job(a, number / splits, WARPS * TILE_ROWS);
    if (job.sequence < 0) return;

    // Rows past the sequence's end repeat its last.
    const u32 last_row = job.queries * sharing - 1, warp_row = threadIdx.x / WARP * TILE_ROWS,
              g = warp_row + threadIdx.x % WARP / 4;
    const auto row_of = [&](u32 in_job) { return smaller(job.first_row + in_job, last_row); };
    const auto span_of = [&](u32 in_job) { return Span(a, job, row_of(in_job) / sharing); };
    const Span spans[2] = {span_of(g), span_of(g + 8)};
    const int all_see_from = span_of(warp_row + TILE_ROWS - 1).first,
              all_see_to = span_of(warp_row).last;
    const int first_tile = span_of(0).first_tile() + number % splits;
    const int end_tile = job.is_padding(a) ? 0 : span_of(WARPS * TILE_ROWS - 1).end_tile();
    if (SPLIT && first_tile >= end_tile) return;
    Ring ring = {a, job.sequence, int(head), SPLIT ? first_tile + 1 : end_tile};
    ring.start(first_tile);

    Queries q;
    i64 results[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const i64 query = job.first_query + row_of(g + 8 * half) / sharing,
                  own_head = head * sharing + row_of(g + 8 * half) % sharing;
        q.load(a.q + (query * a.q_stride + own_head * HEAD) * sizeof(X), half,
               __uint_as_float(a.factor_bits));
        results[half] = job.first_row + g + 8 * half <= last_row
                            ? query * a.key_heads * sharing + own_head
                            : -1;
    }
    const auto element = [](int i) { return i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2; };

    Running running[2];
    float totals[2][HEAD / 4] = {};
#pragma unroll 1
    for (int index = first_tile; index < ring.end_tile; ++index) {
        const int position = index * TILE_KEYS;
        Tile tile;
        tile.first_position = position;
        tile.whole = position >= all_see_from && position + TILE_KEYS - 1 <= all_see_to;
#pragma unroll
        for (int run = 0; run < KEY_RUNS; ++run)
            ring.take(index, run, [&](const Stage& stage) { tile.score(stage, run, q); });
        ring.take(index, KEY_RUNS, [&](const Stage& stage) {
            StoredTerms* stored[2] = {};
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                TileTerms terms = tile.weigh(stage, half, spans[half]);
                if (!q.finite[half]) terms.top = __uint_as_float(NAN_F32);
                running[half].start_tile(terms);
                const u32 own = index - spans[half].first_tile();
                if (SPLIT && results[half] >= 0 && own < a.stored_tiles)
                    stored[half] = a.stored + results[half] * a.stored_tiles + own;
                if (stored[half] && threadIdx.x % 4 == 0) stored[half]->terms = terms;
            }
            tile.each_pv(stage, [&](int half, int i, float pv) {
                if (!SPLIT) running[half].add(totals[half][i], pv);
                if (stored[half]) stored[half]->pv[element(i)] = pv;
            });
        });
        if (SPLIT) break;
    }
#pragma unroll
    for (int turn = 0; turn < HEAD / 4 && !SPLIT; ++turn) {
        const int half = turn % 2, i = turn / 2 * 2;
        float y[2] = {running[half].result(totals[half][i]),
                      running[half].result(totals[half][i + 1])};
        if (job.is_padding(a)) y[0] = y[1] = 0.0f;
        if (results[half] >= 0)
            store_run<X>(a.out + (results[half] * HEAD + element(i)) * sizeof(X), y, 2);
    }
}
