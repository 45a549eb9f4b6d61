// spec/operations/paged_attention.yaml. A row is one head of one query, and an item is a row,
// counted through the rows that share a head of the keys.
//
// A tile is transposed once for all the rows of a batch, so that keys lie across the lanes for the
// scores, and a head's elements for the values. No dot product then needs a sum across lanes.
#include "cache.h"
#include "lengths.h"

#define TILE ATTENTION_TILE_KEYS
#define BATCH_ROWS (8192 / HEAD)
// The keys that surely lie in one page.
#define PIECE 16
// The inner loops keep this many vectors of sums, for each of two or three products.
#define VECTORS 4
#define CHUNK (VECTORS * LANES)
#define PADDED_HEAD_VECTORS ((HEAD_VECTORS + VECTORS - 1) / VECTORS * VECTORS)

typedef struct {
    Cache cache;
    Floats q, out;
    const i32 *page_table, *q_lengths, *k_lengths, *starts;
    i64 queries, q_stride, group, sequences, width, consecutive, window;
    double score_factor;
} Attention;

// Codes are in quads, plus W_BIAS.
typedef struct {
    i32v high[TILE / LANES][HEAD / 4], low[TILE / LANES][HEAD / 4];
    i32v values[PADDED_HEAD_VECTORS][TILE / 4];
    f32v dk[TILE / LANES], dv[TILE / LANES];
} Tile;

typedef struct {
    f32v total[HEAD_VECTORS];  // O
    i8 high[HEAD], low[HEAD];
    i32 high_excess, cross_excess;  // What W_BIAS adds to the two sums of a score.
    float dq, weight, largest;      // dq', L and M
    i64 lowest, highest;            // The positions that it sees.
} Row;

INLINE void stage_words(const i8* from, i64 pitch, i32v* into) {
    i32v words[4];
    transpose(from, pitch, words);
    EACH(i, 4) into[i] = words[i] ^ W_BIASES;
}

// The pieces of the tile at `start` that hold its keys from `from` to `to`. Others keep what they
// had.
static void stage(const Attention* a, i64 sequence, i64 head, i64 start, int from, int to,
                  Tile* tile) {
    const Cache cache = a->cache;
    const i32* pages = a->page_table + sequence * a->width;
    for (int key = from / PIECE * PIECE; key <= to; key += PIECE) {
        const i64 index = (u32)(start + key) / (u32)cache.page_size;
        const i64 page = a->consecutive ? pages[0] + index : index < a->width ? pages[index] : -1;
        if (page < 0 || page >= cache.pages) {  // attention.pages
            EACH(v, PIECE / LANES) tile->dk[key / LANES + v] = 0, tile->dv[key / LANES + v] = NAN;
            continue;
        }
        const Entry entry = entry_at(cache, page, head, start + key - index * cache.page_size);
        ROLLED for (int i = 0; i < PIECE; i += LANES) {
            const int v = (key + i) / LANES;
            tile->dk[v] = READ(f32v, entry.dk + i), tile->dv[v] = READ(f32v, entry.dv + i);
            ROLLED for (int d = 0; d < HEAD; d += 16) {
                stage_words(entry.high + i * HEAD + d, HEAD, &tile->high[v][d / 4]);
                stage_words(entry.low + i * HEAD + d, HEAD, &tile->low[v][d / 4]);
            }
        }
        ROLLED for (int v = 0; v < HEAD_VECTORS; ++v) {
            const i8* values = entry.values + v * LANES * cache.page_size;
            stage_words(values, cache.page_size, &tile->values[v][key / 4]);
        }
    }
}

// attention.score, for VECTORS vectors of keys. Only a low byte can be -128.
INLINE void score(const Row* row, const Tile* tile, int first, f32v* scores) {
    i32v highs[VECTORS] = {}, crosses[2][VECTORS] = {};
    UNROLL_BY(2) for (int q = 0; q < HEAD / 4; ++q) {
        const i32v qh = broadcast_quad(row->high + 4 * q), ql = broadcast_quad(row->low + 4 * q);
        EACH(v, VECTORS) {
            const i32v kh = tile->high[first + v][q], kl = tile->low[first + v][q];
            highs[v] = dot_symmetric(highs[v], kh, qh);
            crosses[0][v] = dot_symmetric(crosses[0][v], kh, ql);
            // A second chain hides the latency of the instructions that add as they multiply.
            i32v* cross = &crosses[AVX512 || NEON][v];
            *cross = W_BIAS ? dot(*cross, kl, qh) : dot_symmetric(*cross, qh, kl);
        }
    }
    EACH(v, VECTORS) {
        const i32v cross = crosses[0][v] + crosses[1][v] - row->cross_excess;
        const f32v dots = CONVERT(highs[v] - row->high_excess + (cross >> 8), f32v);
        scores[first + v] = dots * tile->dk[first + v] * row->dq;
    }
}

INLINE float ceiling(float x) {
    if (!(__builtin_fabsf(x) < 0x1p23f)) return x;
    const float whole = (float)(i32)x;
    return whole < x ? whole + 1.0f : whole;
}

INLINE float decay(float power) {
    return power >= ATTENTION_LEAST_DECAY ? BITS(((i32)power + 127) << 23, float) : 0.0f;
}

// attention.tile and attention.order, for the tile's keys from `from` to `to`.
static void add_tile(Row* row, const Tile* tile, int from, int to) {
    const int first = from / LANES, last = to / LANES;
#define VISIBLE(v) ((u32v)(lane_index() + ((v) * LANES - from)) <= (u32)(to - from))
    f32v terms[TILE / LANES], peaks = -INFINITY;
    for (int v = from / CHUNK * VECTORS; v <= last; v += VECTORS) score(row, tile, v, terms);
    ROLLED for (int v = first; v <= last; ++v)
        peaks = larger(VISIBLE(v) ? terms[v] : peaks, peaks);
    const float m = ceiling(largest_of(ordered((i32v)peaks)));

    i32v p_sums = 0, u_peaks = 0;
    ROLLED for (int v = first; v <= last; ++v) {
        const f32v z = larger(terms[v] - m, ATTENTION_LEAST_POWER), f = z - rne(z);
        const f32v polynomial =
            ((ATTENTION_POLYNOMIAL_0 * f + ATTENTION_POLYNOMIAL_1) * f + ATTENTION_POLYNOMIAL_2) *
                f +
            1.0f;
        const f32v p = VISIBLE(v) ? times_power(polynomial, rne_int(z)) : 0.0f;
        p_sums += rne_int(p * ATTENTION_SUM_UNIT);
        terms[v] = VISIBLE(v) ? p * tile->dv[v] : 0.0f;
        u_peaks = track_amax(u_peaks, terms[v]);
    }
    const float most = amax_of(u_peaks);
    const float top = most > 0 ? BITS(BITS(most, i32) & EXPONENT, float) : most;

    // top is a power of two of at least 2^-91, so this product is the spec's quotient.
    const float to_weight = most > 0 ? ATTENTION_WEIGHT_UNIT / top : 0.0f;
    i8 high[TILE], low[TILE];
    i32v weight_sums = 0;
    ROLLED for (int v = first; v <= last; ++v) {
        const i32v weights = rne_int(terms[v] * to_weight);
        write_bytes(weights, high + v * LANES, low + v * LANES);
        weight_sums += weights;
    }
    const i32 rounding = 128 - W_BIAS * __builtin_reduce_add(weight_sums);

    const float largest = MAX(row->largest, m);
    const float kept = decay(row->largest - largest), added = decay(m - largest);
    const float factor =
        floored_one(top * (256 / ATTENTION_WEIGHT_UNIT) * added, ATTENTION_TERM_FLOOR);
    row->weight = row->weight * kept + (float)__builtin_reduce_add(p_sums) * added;
    row->largest = largest;
    ROLLED for (int d = 0; d < HEAD_VECTORS; d += VECTORS) {
        i32v highs[VECTORS] = {}, lows[VECTORS] = {};
        UNROLL_BY(2) for (int q = from / 4; q <= to / 4; ++q) {
            const i32v wh = broadcast_quad(high + 4 * q), wl = broadcast_quad(low + 4 * q);
            EACH(v, VECTORS) {
                highs[v] = dot_symmetric(highs[v], tile->values[d + v][q], wh);
                lows[v] = dot_symmetric(lows[v], tile->values[d + v][q], wl);
            }
        }
        EACH(v, VECTORS) {
            const f32v pv = CONVERT(highs[v] + ((lows[v] + rounding) >> 8), f32v);
            if (d + v < HEAD_VECTORS) row->total[d + v] = row->total[d + v] * kept + pv * factor;
        }
    }
}

static void start_row(const Attention* a, i64 at, Row* row) {
    i32v codes[HEAD_VECTORS], highs = 0, lows = 0;
    const float dq = quantize_head(a->q, at, 256, codes);
    for (int v = 0; v < HEAD_VECTORS; ++v) {
        write_bytes(codes[v], row->high + v * LANES, row->low + v * LANES);
        highs += high_byte(codes[v]), lows += codes[v] - 256 * high_byte(codes[v]);
        row->total[v] = 0;
    }
    row->high_excess = W_BIAS * __builtin_reduce_add(highs);
    row->cross_excess = W_BIAS * __builtin_reduce_add(highs + lows);
    row->dq = floored_one(dq * (float)a->score_factor, ATTENTION_FACTOR_FLOOR);
    row->weight = 0, row->largest = -INFINITY;
}

INLINE i64 head_of(const Attention* a, i64 key_head, i64 row) {
    return key_head * a->group + row % a->group;
}

INLINE i64 out_at(const Attention* a, i64 key_head, i64 row) {
    return (row / a->group * a->cache.heads * a->group + head_of(a, key_head, row)) * HEAD;
}

// Some rows of one sequence, whose last query is `last_query`.
static void attend(const Attention* a, i64 sequence, i64 last_query, i64 key_head, i64 first,
                   i64 count) {
    const i64 start = a->starts ? count_of(a->starts[sequence]) : 0;
    const i64 last_key = start + count_of(a->k_lengths[sequence]) - 1;
    Row rows[BATCH_ROWS];
    Tile tile;
    for (i64 i = 0; i < count; ++i) {
        const i64 query = (first + i) / a->group;
        start_row(a, query * a->q_stride + head_of(a, key_head, first + i) * HEAD, &rows[i]);
        rows[i].highest = last_key - (last_query - query);
        rows[i].lowest = MAX(rows[i].highest - a->window + 1, start);
    }
    const i64 lowest = rows[0].lowest, highest = rows[count - 1].highest;
    for (i64 at = lowest / TILE * TILE; at <= highest; at += TILE) {
        stage(a, sequence, key_head, at, MAX(lowest - at, 0), MIN(highest - at, TILE - 1), &tile);
        for (Row* row = rows; row < rows + count; ++row) {
            const i64 from = MAX(row->lowest - at, 0), to = MIN(row->highest - at, TILE - 1);
            if (from <= to) add_tile(row, &tile, from, to);
        }
    }
    for (i64 i = 0; i < count; ++i) {
        const float factor = rows[i].dq == rows[i].dq ? ATTENTION_SUM_UNIT / rows[i].weight : NAN;
        const i64 at = out_at(a, key_head, first + i);
        for (int v = 0; v < HEAD_VECTORS; ++v)
            store(a->out, at + v * LANES, LANES,
                  floored(rows[i].total[v], ATTENTION_TERM_FLOOR) * factor);
    }
}

KERNEL(paged_attention, Attention) {
    const i64 rows = a->queries * a->group;
    for (i64 key_head = first / rows; key_head * rows < end; ++key_head) {
        i64 row = MAX(first - key_head * rows, 0), queries = 0;
        const i64 stop = MIN(end - key_head * rows, rows);
        for (i64 sequence = 0; sequence < a->sequences && row < stop; ++sequence) {
            queries += count_of(a->q_lengths[sequence]);
            for (i64 count; (count = MIN(MIN(queries * a->group, stop) - row, BATCH_ROWS)) > 0;
                 row += count)
                attend(a, sequence, queries - 1, key_head, row, count);
        }
        for (; row < stop; ++row)
            __builtin_memset(a->out.data + out_at(a, key_head, row) * size_of(a->out.dtype), 0,
                             HEAD * size_of(a->out.dtype));
    }
}
