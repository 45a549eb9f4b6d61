// What attention's kernels share: finding a query's sequence, the keys that it sees, and their
// pages.
#pragma once
#include "cache.cuh"

constexpr int TILE_KEYS = PAGED_ATTENTION_TILE_KEYS;
// So many keys always lie on one page.
constexpr int PAGE_RUN = 16, TILE_RUNS = TILE_KEYS / PAGE_RUN;

// What a tile gives a query's head.
struct TileTerms {
    float m, l, top;
};
// Whole sectors, since the rest of one that is written in part would have to come from memory.
struct alignas(32) StoredTerms {
    float pv[HEAD];
    TileTerms terms;
};

struct Arguments {
    const u8 *q, *cache;
    const int *page_table, *q_lengths, *k_lengths, *starts;
    u8* out;
    StoredTerms* stored;  // [query][head][tile, from the query's first]
    i64 queries, q_stride, key_heads, pages, sequences, table_width, consecutive;
    i64 factor_bits, window, stored_tiles;
    i64 jobs, parts;  // For each head of the keys: a bound on the jobs, and the blocks of each.
};

DEVICE int count_of(int length) { return u32(length) <= PAGED_ATTENTION_MAX_KEYS ? length : 0; }

// A sequence's rows are its queries, each with the GQA_GROUP heads that share one head of the keys.
// They are cut into jobs. The rows of q past the last sequence count as one more, which is padding.
struct Job {
    int sequence = -1, first_query = 0, queries = 0, first_row = 0, start = 0, first_position = 0;

    // By a whole warp. Without such a job, `sequence` is -1.
    DEVICE Job(const Arguments& a, u32 index, u32 job_rows) {
        u32 queries_before = 0, jobs_before = 0;
        for (u32 base = 0; base <= a.sequences; base += WARP) {
            const u32 own = base + threadIdx.x % WARP;
            const auto own_of = [&](const int* all) {
                return all && own < a.sequences ? count_of(all[own]) : 0;
            };
            // Asked for together, since each would keep the keys waiting for as long again.
            const u32 own_start = own_of(a.starts), keys = own_of(a.k_lengths),
                      length = own == a.sequences ? a.queries : own_of(a.q_lengths);
            const u32 query_end = queries_before + warp_prefix_sum(length),
                      first = query_end - length;
            const u32 present = valid_items(first, a.queries, length),
                      jobs = ceil_div(present * GQA_GROUP, job_rows);
            const u32 job_end = jobs_before + warp_prefix_sum(jobs);
            if (const u32 hits = __ballot_sync(ALL_LANES, index < job_end)) {
                const int lane = __ffs(hits) - 1;
                const auto of_hit = [&](u32 value) { return __shfl_sync(ALL_LANES, value, lane); };
                sequence = base + lane, first_query = of_hit(first), queries = of_hit(present);
                first_row = (index - of_hit(job_end - jobs)) * job_rows, start = of_hit(own_start);
                first_position = of_hit(own_start + keys - length);
                break;
            }
            queries_before = __shfl_sync(ALL_LANES, query_end, WARP - 1);
            jobs_before = __shfl_sync(ALL_LANES, job_end, WARP - 1);
        }
    }

    DEVICE bool is_padding(const Arguments& a) const { return sequence == a.sequences; }
};

// attention.visible: the first and the last position that a query sees.
struct Span {
    int first, last;

    DEVICE static Span of(const Arguments& a, const Job& job, int query) {
        const int last = job.is_padding(a) ? -1 : job.first_position + query;
        return {larger(last - int(a.window) + 1, job.start), last};
    }
    DEVICE bool has(int position) const { return position >= first && position <= last; }
    DEVICE bool has_tile(int tile) const {
        return has(tile * TILE_KEYS) && has(tile * TILE_KEYS + TILE_KEYS - 1);
    }
    DEVICE int first_tile() const { return first / TILE_KEYS; }
    DEVICE int end_tile() const { return last < first ? 0 : last / TILE_KEYS + 1; }
};

// A job's rows, for one head of the keys. Those past the sequence's end repeat its last.
struct Rows {
    const Arguments& a;
    u32 head;
    Job job;

    // The later queries of a prompt have more keys, and so have the lower numbers.
    DEVICE Rows(const Arguments& a, u32 number, u32 job_rows)
        : a(a),
          head(number % u32(a.key_heads)),
          job(a, a.jobs - 1 - number / u32(a.key_heads), job_rows) {}

    DEVICE u32 count() const { return job.queries * GQA_GROUP - job.first_row; }
    DEVICE u32 in_sequence(u32 row) const { return job.first_row + smaller(row, count() - 1); }
    DEVICE u32 query(u32 row) const { return in_sequence(row) / GQA_GROUP; }
    DEVICE u32 q_head(u32 row) const { return head * GQA_GROUP + in_sequence(row) % GQA_GROUP; }
    DEVICE const u8* q(u32 row) const {
        return a.q +
               (i64(job.first_query + query(row)) * a.q_stride + q_head(row) * HEAD) * sizeof(X);
    }
    // Among all the heads of all queries.
    DEVICE i64 index(u32 row) const {
        return i64(job.first_query + query(row)) * a.key_heads * GQA_GROUP + q_head(row);
    }
    DEVICE u8* out(u32 row) const { return a.out + index(row) * HEAD * sizeof(X); }

    // Both ends of what a row sees rise with the row.
    DEVICE Span span(u32 row) const { return Span::of(a, job, query(row)); }
    DEVICE Span any_see(u32 first, u32 last) const { return {span(first).first, span(last).last}; }
    DEVICE Span all_see(u32 first, u32 last) const { return {span(last).first, span(first).last}; }

    // attention.pages. It is -1 if the cache lacks it.
    DEVICE int page_of(u32 position) const {
        const int* row = a.page_table + job.sequence * a.table_width;
        const u32 index = position / PAGE;
        const i64 page = a.consecutive           ? i64(row[0]) + index
                         : index < a.table_width ? row[index]
                                                 : -1;
        return page >= 0 && page < a.pages ? page : -1;
    }
};

// A run of keys on one page.
struct KeyRun {
    int slot, page_number;
    Page<const u8> page;

    DEVICE KeyRun(const Rows& rows, u32 position, int page_number)
        : slot(position % PAGE),
          page_number(page_number),
          page(rows.a.cache, page_number, rows.a.key_heads, rows.head) {}
    DEVICE KeyRun(const Rows& rows, u32 position)
        : KeyRun(rows, position, rows.page_of(position)) {}

    // The codes of a missing key stay as they were, since its dv makes NaN of whatever sees it.
    DEVICE void copy(void* to, const u8* from) const {
        if (page_number >= 0) start_copy((u8*)to, from);
    }
    DEVICE void copy_steps(void* to, const u8* from, u32 missing) const {
        copy(to, from);
        if (page_number < 0) *(Chunk<16>*)to = {missing, missing, missing, missing};
    }
};

// The pages of a tile. Each lane of a warp looks up one run's.
struct TilePages {
    u32 first_position;
    int own;

    DEVICE TilePages(const Rows& rows, int tile, bool exists = true)
        : first_position(tile * TILE_KEYS),
          own(exists ? rows.page_of(first_position + threadIdx.x % TILE_RUNS * PAGE_RUN) : -1) {}

    DEVICE KeyRun run(const Rows& rows, u32 index) const {
        const int page = PAGE % TILE_KEYS ? __shfl_sync(ALL_LANES, own, index) : own;
        return KeyRun(rows, first_position + index * PAGE_RUN, page);
    }
};
