// Ends an attention whose tiles were split. A thread block takes 32 elements of one head of one
// query, and THREADS tiles at a time.
//
// A tile's factors depend only on the largest m up to it, so each thread works out one tile's. That
// leaves one step for each tile that has to wait for the one before.
#include "attention_terms.cuh"

constexpr int WARPS = THREADS / WARP, ROW_BLOCKS = ceil_div(HEAD, WARP);

extern "C" __global__ void __launch_bounds__(THREADS) add_tiles(const Arguments a) {
    __shared__ float pv[THREADS][WARP], of_warps[WARPS];
    __shared__ float4 factors[THREADS];
    const u32 row = blockIdx.x / ROW_BLOCKS, first_element = blockIdx.x % ROW_BLOCKS * WARP,
              query = row / u32(a.key_heads * GQA_GROUP), lane = threadIdx.x % WARP;
    let_next_kernel_start();
    const Job job(a, query, GQA_GROUP);
    const Span span = Span::of(a, job, query - job.first_query);
    int tiles = span.end_tile() - span.first_tile();
    // With more tiles than that, some key is missing. Adding none then gives NaN.
    if (tiles > a.stored_tiles) tiles = 0;
    const StoredTerms* stored = a.stored + row * a.stored_tiles;

    wait_for_previous_kernel();
    Running all;
    float total = 0.0f;
    for (int first = 0; first < tiles; first += THREADS) {
        const int count = smaller(tiles - first, int(THREADS)), column = threadIdx.x % 8 * 4;
        for (int tile = threadIdx.x / 8; tile < count && first_element + column < HEAD;
             tile += THREADS / 8)
            start_copy((u8*)&pv[tile][column],
                       (const u8*)&stored[first + tile].pv[first_element + column]);
        close_copy_group();
        const TileTerms terms = stored[first + smaller(int(threadIdx.x), count - 1)].terms;

        // Each thread finds the largest m before its tile, and goes on from there.
        float upto = terms.m;
#pragma unroll
        for (int step = 1; step < WARP; step *= 2)
            upto = fmaxf(upto, __shfl_up_sync(ALL_LANES, upto, step));
        if (lane == WARP - 1) of_warps[threadIdx.x / WARP] = upto;
        const float before = __shfl_up_sync(ALL_LANES, upto, 1);
        __syncthreads();
        Running own = {lane ? fmaxf(all.largest, before) : all.largest};
#pragma unroll
        for (int warp = 0; warp < WARPS; ++warp) {
            if (warp < threadIdx.x / WARP) own.largest = fmaxf(own.largest, of_warps[warp]);
            all.largest = fmaxf(all.largest, of_warps[warp]);
        }
        own.start_tile(terms);
        factors[threadIdx.x] = {own.kept, own.factor, own.weight};
        wait_for_copies<0>();
        __syncthreads();

        // A decay is a power of two, and where its product is subnormal, attention.order's floors
        // keep that from mattering.
#pragma unroll 16
        for (int tile = 0; tile < (threadIdx.x < WARP ? count : 0); ++tile) {
            const float4 each = factors[tile];
            total = add_exact_product(pv[tile][lane] * each.y, total, each.x);
            all.weight = add_exact_product(each.z, all.weight, each.x);
        }
        __syncthreads();
    }
    if (threadIdx.x < WARP && first_element + lane < HEAD)
        store_results<1>(a.out + (i64(row) * HEAD + first_element + lane) * sizeof(X), &total,
                         all.scale(a, job));
}
