// What attention's kernels share: finding a query's sequence, and adding tiles in order.
#pragma once
#include "cache.cuh"

constexpr int TILE_KEYS = PAGED_ATTENTION_TILE_KEYS;
#define MINUS_INFINITY __uint_as_float(0xff800000)

// What a tile gives a query's head.
struct TileTerms {
    float m, l, top;
};
struct alignas(16) StoredTerms {
    float pv[HEAD];
    TileTerms terms;
};

struct Arguments {
    const u8 *q, *cache;
    const int *page_table, *q_lengths, *k_lengths, *starts;
    u8* out;
    StoredTerms* stored;  // [query][head][tile, from the query's first]
    i64 queries, q_stride, key_heads, sharing, pages, sequences, table_width, consecutive;
    i64 factor_bits, window, stored_tiles;
};

DEVICE int count_of(int length) { return u32(length) <= PAGED_ATTENTION_MAX_KEYS ? length : 0; }

// A sequence's rows are its queries, each with the heads that share one head of the keys. They are
// cut into jobs. The rows of q past the last sequence count as one more, which is padding.
struct Job {
    int sequence = -1, first_query = 0, queries = 0, first_row = 0, start = 0, first_position = 0;

    // By a whole warp. Without such a job, `sequence` is -1.
    DEVICE Job(const Arguments& a, u32 index, u32 job_rows) {
        u32 queries_before = 0, jobs_before = 0;
        for (u32 base = 0; base <= a.sequences; base += WARP) {
            const u32 own = base + threadIdx.x % WARP;
            const u32 length = own < a.sequences    ? count_of(a.q_lengths[own])
                               : own == a.sequences ? a.queries
                                                    : 0;
            const u32 query_end = queries_before + warp_prefix_sum(length),
                      first = query_end - length;
            const u32 present = valid_items(first, a.queries, length),
                      jobs = ceil_div(present * u32(a.sharing), job_rows);
            const u32 job_end = jobs_before + warp_prefix_sum(jobs);
            if (const u32 hits = __ballot_sync(ALL_LANES, index < job_end)) {
                const int lane = __ffs(hits) - 1;
                const auto of_hit = [&](u32 value) { return __shfl_sync(ALL_LANES, value, lane); };
                sequence = base + lane, first_query = of_hit(first), queries = of_hit(present);
                first_row = (index - of_hit(job_end - jobs)) * job_rows,
                first_position = -of_hit(length);
                break;
            }
            queries_before = __shfl_sync(ALL_LANES, query_end, WARP - 1);
            jobs_before = __shfl_sync(ALL_LANES, job_end, WARP - 1);
        }
        if (sequence < 0 || is_padding(a)) return;
        start = a.starts ? count_of(a.starts[sequence]) : 0;
        first_position += start + count_of(a.k_lengths[sequence]);
    }

    DEVICE bool is_padding(const Arguments& a) const { return sequence == a.sequences; }
};

// attention.visible: the first and the last position that a query sees.
struct Span {
    int first, last;

    DEVICE Span(const Arguments& a, const Job& job, int query) : last(job.first_position + query) {
        first = larger(last - int(a.window) + 1, job.start);
    }
    DEVICE int first_tile() const { return first / TILE_KEYS; }
    DEVICE int end_tile() const { return last < first ? 0 : last / TILE_KEYS + 1; }
};

// attention.order, for one head of one query.
struct Running {
    float largest = MINUS_INFINITY, weight = 0.0f, kept = 1.0f, factor = 0.0f;

    DEVICE static float decay(float power) {
        return power >= PAGED_ATTENTION_LEAST_DECAY
                   ? __uint_as_float(nearest_integer(power) + 127 << 23)
                   : 0.0f;
    }

    // Then `add` takes each of the tile's pv. A tile without a visible key has l = top = 0 and m =
    // -inf, and so changes nothing.
    DEVICE void start_tile(TileTerms tile) {
        const float next = fmaxf(largest, tile.m), own = decay(tile.m - next);
        kept = decay(largest - next), largest = next;
        weight = weight * kept + tile.l * own;
        factor = floored(tile.top * (256 / PAGED_ATTENTION_WEIGHT_UNIT) * own,
                         PAGED_ATTENTION_TERM_FLOOR);
    }
    DEVICE void add(float& total, float pv) const { total = total * kept + pv * factor; }
    DEVICE float result(float total) const {
        return floored(total, PAGED_ATTENTION_TERM_FLOOR) * (PAGED_ATTENTION_SUM_UNIT / weight);
    }
};
