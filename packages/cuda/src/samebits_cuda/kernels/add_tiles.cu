// Ends an attention whose tiles were split. A thread block takes one head of one query, and a
// thread adds one element's terms in order.
#include "sequences.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) add_tiles(const Arguments a) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    const u32 query = blockIdx.x / u32(a.key_heads * a.sharing);
    const Job job(a, query, a.sharing);
    if (threadIdx.x >= HEAD) return;
    const Span span(a, job, query - job.first_query);
    const int tiles = job.is_padding(a) ? 0 : span.end_tile() - span.first_tile();
    const StoredTerms* stored = a.stored + blockIdx.x * a.stored_tiles;
    Running running;
    float total = 0.0f;
    // With more tiles than that, some key is missing. Adding none then gives NaN.
#pragma unroll 8
    for (int i = 0; i < (tiles > a.stored_tiles ? 0 : tiles); ++i) {
        running.start_tile(stored[i].terms);
        running.add(total, stored[i].pv[threadIdx.x]);
    }
    const float y = job.is_padding(a) ? 0.0f : running.result(total);
    store_bits<X>(a.out, i64(blockIdx.x) * HEAD + threadIdx.x, downcast<X>(y));
}
