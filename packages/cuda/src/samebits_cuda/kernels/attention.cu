// paged_attention. A warp takes 16 rows of one sequence, and waits for no other.
//
// It adds their tiles as it goes or, if SPLIT, takes one tile alone and leaves its terms to
// add_tiles.cu.
#include "attention_tile.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) attention(const Arguments a) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    // The later queries of a prompt have more keys, and so start first. A block's warps share their
    // keys.
    const u32 block = gridDim.x - 1 - blockIdx.x, head = block % u32(a.key_heads),
              sharing = a.sharing;
    const u32 warp = block / u32(a.key_heads) * (THREADS / WARP) + threadIdx.x / WARP;
    // The rows' first tiles differ by one at most.
    const u32 splits = SPLIT ? a.stored_tiles + 1 : 1;
    const Job job(a, warp / splits, TILE_ROWS);
    if (job.sequence < 0) return;

    // Rows past the sequence's end repeat its last.
    const u32 last_row = job.queries * sharing - 1, g = threadIdx.x % WARP / 4;
    const auto row_of = [&](u32 in_job) { return smaller(job.first_row + in_job, last_row); };
    const auto span_of = [&](u32 in_job) { return Span(a, job, row_of(in_job) / sharing); };
    const Span spans[2] = {span_of(g), span_of(g + 8)};
    const int first_tile = span_of(0).first_tile() + warp % splits;
    int end_tile = job.is_padding(a) ? 0 : span_of(TILE_ROWS - 1).end_tile();
    if (SPLIT && first_tile >= end_tile) return;
    if (SPLIT) end_tile = first_tile + 1;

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
    for (int index = first_tile; index < end_tile; ++index) {
        Tile tile = {a, job.sequence, int(head), index * TILE_KEYS};
        float scores[2][KEY_RUNS * RUN];
        StoredTerms* stored[2] = {};
        tile.score(scores, q, spans);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            tile.weigh(scores[half], half);
            if (!q.finite[half]) tile.terms[half].top = __uint_as_float(NAN_F32);
            running[half].start_tile(tile.terms[half]);
            const u32 own = index - spans[half].first_tile();
            if (SPLIT && results[half] >= 0 && own < a.stored_tiles)
                stored[half] = a.stored + results[half] * a.stored_tiles + own;
            if (stored[half] && threadIdx.x % 4 == 0) stored[half]->terms = tile.terms[half];
        }
        tile.each_pv([&](int half, int i, float pv) {
            if (!SPLIT) running[half].add(totals[half][i], pv);
            if (stored[half]) stored[half]->pv[element(i)] = pv;
        });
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
