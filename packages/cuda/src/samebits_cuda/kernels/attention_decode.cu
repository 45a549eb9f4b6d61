// paged_attention for few queries, where the time is that of reading the cache.
//
// The cache is the MMAs' left operand, and goes straight from memory into registers. The right one
// is the high and the low bytes of four rows, so a lane gets both sums of row t. A warpgroup
// takes a tile, and asks for its next one as soon as the registers are free.
//
// A thread block takes one job, and adds its warpgroups' tiles as it goes. If SPLIT, several blocks
// share the job's tiles, and leave their terms to add_tiles.cu.
#include "attention_terms.cuh"

constexpr int WARPS = THREADS / WARP, WARPGROUPS = THREADS / WARPGROUP, ROWS = 4 * GROUPS;
constexpr int KEY_RUNS = TILE_KEYS / (4 * RUN), VALUE_TILES = ceil_div(HEAD, 4 * TILE_ROWS);

// Lines of high and low bytes. The padding keeps two lines' runs on different banks.
template <int RUNS> using Operand = Chunk<RUN>[ROWS][2][4 * (RUNS | 1)];

struct Shared {
    Operand<HEAD_RUNS> q;
    Operand<KEY_RUNS> weights[WARPGROUPS];
    float dots[WARPGROUPS][ROWS][TILE_KEYS + 8], dq[ROWS];
    // One iteration's terms are added while the next one's are written.
    StoredTerms terms[SPLIT ? 1 : 2][SPLIT ? 1 : WARPGROUPS][ROWS];
};
extern __shared__ __align__(32) u8 shared[];
static_assert(SHARED_BYTES >= sizeof(Shared));

DEVICE u32 lane() { return threadIdx.x % WARP; }

DEVICE Chunk<RUN> load(const u8* from) {
    const uint4 words = load_once(from);
    return {words.x, words.y, words.z, words.w};
}

template <class Right>
DEVICE void multiply_run(int (&sums)[4], const Chunk<RUN> (&left)[2], const Chunk<RUN>& right) {
#pragma unroll
    for (int dot = 0; dot < 2; ++dot) {
        const u32 *upper = left[0].word + 2 * dot, *lower = left[1].word + 2 * dot;
        multiply<i8, Right>(sums, {upper[0], lower[0], upper[1], lower[1]}, right, dot);
    }
}

// A lane's share of a tile. Where no row sees a key, or its page is missing, it may be anything.
struct Share {
    const Rows& rows;
    Span seen;
    // The warp, from 0 to 3, has 32 of the keys, and every fourth 16 of the values' elements.
    u32 warp;
    // [run of keys][high or low][part of the head][g or g + 8]
    Chunk<RUN> keys[2][2][HEAD_RUNS][2];
    Chunk<RUN> values[VALUE_TILES][KEY_RUNS][2];
    Chunk<16> dk, dv;

    DEVICE bool is_needed(const TilePages& pages, const KeyRun& run, int index) const {
        const int first = pages.first_position + index * PAGE_RUN;
        return run.page_number >= 0 && first <= seen.last && first + PAGE_RUN > seen.first;
    }

    DEVICE void fetch_keys(const TilePages& pages) {
#pragma unroll
        for (int own = 0; own < 2; ++own) {
            const KeyRun run = pages.run(rows, 2 * warp + own);
            if (!is_needed(pages, run, 2 * warp + own)) continue;
#pragma unroll
            for (int turn = 0; turn < 4 * HEAD_RUNS; ++turn) {
                const int low = turn / (2 * HEAD_RUNS), half = turn / HEAD_RUNS % 2,
                          part = turn % HEAD_RUNS, column = (4 * part + lane() % 4) * RUN;
                const u8* key = run.page.key(low, run.slot + lane() / 4 + 8 * half);
                if (column < HEAD) keys[own][low][part][half] = load(key + column);
            }
        }
    }

    DEVICE void fetch_values(const TilePages& pages) {
        const KeyRun own = pages.run(rows, lane() / 4);
        dv = {NAN_F32, NAN_F32, NAN_F32, NAN_F32};
        if (is_needed(pages, own, lane() / 4)) {
            dk = *(const Chunk<16>*)own.page.dk(own.slot + lane() % 4 * 4);
            dv = *(const Chunk<16>*)own.page.dv(own.slot + lane() % 4 * 4);
        }
#pragma unroll
        for (int part = 0; part < KEY_RUNS; ++part) {
            const KeyRun run = pages.run(rows, 4 * part + lane() % 4);
            if (!is_needed(pages, run, 4 * part + lane() % 4)) continue;
#pragma unroll
            for (int turn = 0; turn < 2 * VALUE_TILES; ++turn) {
                const int element = first_element(turn / 2) + 8 * (turn % 2);
                if (element < HEAD)
                    values[turn / 2][part][turn % 2] = load(run.page.value(element, run.slot));
            }
        }
    }
    DEVICE int first_element(int tile) const { return (4 * tile + warp) * TILE_ROWS + lane() / 4; }

    // The low bytes of the keys meet (0, qh), and so add to the sums of ql. Past the head's end, q
    // is zeros.
    DEVICE void multiply_keys(float (*dots)[TILE_KEYS + 8], const Operand<HEAD_RUNS>& q) const {
        const u32 g = lane() / 4, t = lane() % 4;
#pragma unroll
        for (int group = 0; group < ROWS; group += 4) {
            int sums[2][4] = {};
#pragma unroll
            for (int part = 0; part < HEAD_RUNS; ++part) {
                const auto& row = q[group + g / 2];
                const Chunk<RUN> both = row[g % 2][4 * part + t],
                                 high = g % 2 ? row[0][4 * part + t] : Chunk<RUN>{};
#pragma unroll
                for (int turn = 0; turn < 4; ++turn)
                    multiply_run<i8>(sums[turn % 2], keys[turn % 2][turn / 2][part],
                                     turn / 2 ? high : both);
            }
#pragma unroll
            for (int i = 0; i < 4; ++i)
                dots[group + t][32 * warp + 8 * i + g] =
                    joined(sums[i / 2][i % 2 * 2], sums[i / 2][i % 2 * 2 + 1]);
        }
    }

    // attention.tile, for one row. A lane has four keys.
    DEVICE TileTerms weigh(Operand<KEY_RUNS>& weights, int row, const float* dots, float dq,
                           Span span, int first_position) const {
        const int position = first_position + 4 * lane();
        const auto own = ((const Chunk<16>*)dots)[lane()];
        float s[4], m = MINUS_INFINITY;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const float score = (__uint_as_float(own.word[i]) * __uint_as_float(dk.word[i])) * dq;
            m = fmaxf(m, s[i] = span.has(position + i) ? score : MINUS_INFINITY);
        }
        m = ceilf(reduce<WARP>(m, Largest{}));
        int l = 0;
        u32 most = 0;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const float u = probability(s[i], m, l) * __uint_as_float(dv.word[i]);
            most = larger(most, __float_as_uint(s[i] = span.has(position + i) ? u : 0.0f));
        }
        const float top = top_of(reduce<WARP>(most, Largest{}), dq);
        split_weights(((u32*)weights[row][0])[lane()], ((u32*)weights[row][1])[lane()], s, top);
        return {m, float(reduce<WARP>(l, Plus{})), top};
    }

    // Of row t of a group.
    DEVICE void multiply_values(StoredTerms* into, const Operand<KEY_RUNS>& weights,
                                int group) const {
        const u32 g = lane() / 4, t = lane() % 4;
#pragma unroll
        for (int tile = 0; tile < VALUE_TILES; ++tile) {
            int sums[4] = {0, 128, 0, 128};
#pragma unroll
            for (int part = 0; part < KEY_RUNS; ++part)
                multiply_run<u8>(sums, values[tile][part],
                                 weights[group + g / 2][g % 2][4 * part + t]);
#pragma unroll
            for (int half = 0; half < 2 && into && first_element(tile) < HEAD; ++half)
                into->pv[first_element(tile) + 8 * half] =
                    joined(sums[2 * half], sums[2 * half + 1]);
        }
    }
};

// The warps take rows in turn, and a lane has 8 elements.
struct QueryRows {
    static constexpr int TURNS = ceil_div(ROWS, WARPS);
    float x[TURNS][8];

    DEVICE QueryRows(const Rows& rows, u32 warp) {
#pragma unroll
        for (int i = 0; i < TURNS; ++i)
            load_run<X>(x[i], rows.q(i * WARPS + warp) + 8 * lane() * sizeof(X),
                        HEAD - 8 * int(lane()));
    }
    DEVICE void quantize(Shared& memory, const Arguments& a, u32 warp) const {
#pragma unroll
        for (int i = 0; i < TURNS && i * WARPS + warp < ROWS; ++i) {
            const Quantizer quantizer = Quantizer::of<WARP>(x[i]);
            auto& row = memory.q[i * WARPS + warp];
            if (lane() == 0) memory.dq[i * WARPS + warp] = score_factor(a, quantizer);
#pragma unroll
            for (int j = 0; j < 2 && lane() < 8 * HEAD_RUNS; ++j)
                quantizer.split(((u32*)row[0])[2 * lane() + j], ((u32*)row[1])[2 * lane() + j],
                                x[i] + 4 * j);
        }
    }
};

// attention.order. A thread has runs of four elements.
struct Totals {
    static constexpr int ROW_RUNS = HEAD / 4, TURNS = ceil_div(ROWS * ROW_RUNS, THREADS);
    Running running[TURNS];
    float totals[TURNS][4] = {};

    template <class Visit> DEVICE void each(Visit visit) {
#pragma unroll
        for (int i = 0; i < TURNS; ++i) {
            const u32 run = i * THREADS + threadIdx.x;
            if (run < ROWS * ROW_RUNS) visit(running[i], totals[i], run / ROW_RUNS, run % ROW_RUNS);
        }
    }
    DEVICE void add(const StoredTerms (&tile)[ROWS]) {
        each([&](Running& own, float (&total)[4], u32 row, u32 run) {
            const auto pv = ((const Chunk<16>*)tile[row].pv)[run];
            own.start_tile(tile[row].terms);
#pragma unroll
            for (int i = 0; i < 4; ++i) own.add(total[i], __uint_as_float(pv.word[i]));
        });
    }
    DEVICE void store(const Rows& rows) {
        each([&](Running& own, float (&total)[4], u32 row, u32 run) {
            if (row < rows.count())
                store_results<4>(rows.out(row) + 4 * run * sizeof(X), total,
                                 own.scale(rows.a, rows.job));
        });
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    attention_decode(const Arguments a) {
    Shared& memory = *(Shared*)shared;
    const u32 warp = uniform_warp(), warpgroup = warp / 4;
    const u32 parts = SPLIT ? a.parts : 1, step = parts * WARPGROUPS;
    if (!SPLIT) let_next_kernel_start();
    wait_for_previous_kernel();
    if (SPLIT) let_next_kernel_start();  // Only now may add_tiles read the lengths.
    const Rows rows(a, blockIdx.x / parts, ROWS);
    if (rows.job.sequence < 0) return;
    Share share = {rows, rows.any_see(0, ROWS - 1), warp % 4};
    const int start = share.seen.first_tile() + blockIdx.x % parts * WARPGROUPS,
              end = share.seen.end_tile();
    if (SPLIT && start >= end) return;
    const TilePages pages(rows, start + warpgroup, start + warpgroup < end);
    const QueryRows q(rows, warp);
    share.fetch_keys(pages), share.fetch_values(pages);
    q.quantize(memory, a, warp);
    __syncthreads();

    Totals totals;
#pragma unroll 1
    for (int first = start, turn = 0; first < end; first += step, turn ^= 1) {
        const int tile = first + warpgroup;
        const auto terms_of = [&](u32 row) -> StoredTerms* {
            if (!SPLIT) return &memory.terms[turn][warpgroup][row];
            const u32 own = tile - rows.span(row).first_tile();
            const bool has_room = row < rows.count() && own < a.stored_tiles;
            return has_room ? a.stored + rows.index(row) * a.stored_tiles + own : nullptr;
        };
        // A warpgroup without a tile goes through the same barriers: racecheck reports a race if it
        // waits at the block's while the other passes barriers of its own.
        const bool has_tile = WARPGROUPS == 1 || tile < end;
        const TilePages next(rows, tile + step, tile + step < end);
        if (has_tile) {
            share.multiply_keys(memory.dots[warpgroup], memory.q);
            share.fetch_keys(next);
        }
        __syncthreads();
        if (has_tile) {
#pragma unroll
            for (int group = 0; group < ROWS; group += 4) {
                const u32 row = group + warp % 4;
                const TileTerms terms =
                    share.weigh(memory.weights[warpgroup], row, memory.dots[warpgroup][row],
                                memory.dq[row], rows.span(row), tile * TILE_KEYS);
                if (StoredTerms* into = terms_of(row); into && lane() < 8)
                    (&into->terms.m)[lane()] = lane() == 0   ? terms.m
                                               : lane() == 1 ? terms.l
                                                             : terms.top;
            }
        }
        __syncthreads();
        if (has_tile) {
#pragma unroll
            for (int group = 0; group < ROWS; group += 4)
                share.multiply_values(terms_of(group + lane() % 4), memory.weights[warpgroup],
                                      group);
            share.fetch_values(next);
        }
        if (SPLIT) continue;
        __syncthreads();
#pragma unroll
        for (int each = 0; each < WARPGROUPS && first + each < end; ++each)
            totals.add(memory.terms[turn][each]);
    }
    if (!SPLIT) totals.store(rows);
}
