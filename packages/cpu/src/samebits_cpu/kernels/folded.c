// folded_matmul, folded_sums and grouped_matmul. The weight is folded as it is read: in registers
// for one token, and into a panel in L1 for several.
#include "tiles.h"
#if AMX
#include "amx.h"
#endif

// The accumulators of the inner loop: vectors of rows by tokens, as many as the registers hold.
#define PANEL_VECTORS 4
#define GROUP_TOKENS (AVX512 ? 6 : NEON ? 4 : 2)
#define WIDEST_GROUP (AMX ? 16 : GROUP_TOKENS)
#define PANEL_ROWS (PANEL_VECTORS * LANES)
#define PANEL_TILES (PANEL_ROWS / TILE_ROWS)
// For one token, a chunk of this many row tiles goes through all of K together. Its tiles are
// contiguous for each K tile.
#define CHUNK_TILES 64
// This many K tiles of a chunk are read together, since a core reads several places in memory at
// once faster than one. A Xeon is fastest with eight, and a Zen 3 with two.
#define STREAMS (AVX512 ? 8 : 2)

typedef struct {
    const u8* tiles;
    const float* rows;
    const i8* codes;
    const i32* multipliers;
    const float* steps;
    i32* excess;  // For each token, what W_BIAS adds to its sums.
    const i32* experts;
    Floats bias, out;
    i64 gives_sums, n, row_tiles, k_tiles;
    i64 results, results_per_token, expert_count, block_results;
} Product;

typedef VECTOR(i32, TILE_ROWS) TileSums;
typedef VECTOR(float, 2 * LANES) RowFactors;

// An item is a token.
KERNEL(sum_excess, Product) {
    for (i64 token = first; token < end; ++token) {
        i32v total = 0;
        for (i64 block = token * a->k_tiles; block < (token + 1) * a->k_tiles; ++block) {
            i32v sum = 0;
            EACH(v, TILE_QUADS / LANES) {
                sum =
                    dot(sum, W_BIASES, READ(i32v, a->codes + block * TILE_COLUMNS + 4 * LANES * v));
            }
            total += sum * a->multipliers[block];
        }
        a->excess[token] = __builtin_reduce_add(total);
    }
}

// The F of a tile's rows, in the order of the lanes.
INLINE void read_factors(const Product* a, i64 row_tile, f32v factors[TILE_VECTORS]) {
    const VECTOR(float, 2 * TILE_ROWS) both =
        READ(VECTOR(float, 2 * TILE_ROWS), a->rows + 2 * TILE_ROWS * row_tile);
    EACH(lane, TILE_ROWS) factors[lane / LANES][lane % LANES] = both[lane / 2 * 2 + lane % 2 * 16];
}

// folded_matmul.output, for one row of the result and some consecutive tiles.
OUTLINE void finish(const Product* a, i64 result, i64 row_tile, i64 count, const i32v* sums,
                    bool biased) {
    const i64 token = result / a->results_per_token, n = a->n;
    const Floats bias = a->bias, out = a->out;
    for (i64 t = 0; t < count; ++t) {
        const TileSums by_lane = READ(TileSums, sums + t * TILE_VECTORS);
        i32v by_row[TILE_VECTORS];
        EACH(row, TILE_ROWS) by_row[row / LANES][row % LANES] = by_lane[row % 8 * 2 + row / 8];
        ROLLED for (int v = 0; v < TILE_VECTORS; ++v) {
            const i64 row = (row_tile + t) * TILE_ROWS + v * LANES;
            const RowFactors factors = READ(RowFactors, a->rows + 2 * row);
            const i32v s =
                factors.even == 0 ? 0 : by_row[v] - (W_BIAS && biased ? a->excess[token] : 0);
            if (a->gives_sums) {
                copy_bytes(out.data + 4 * (result * n + row), &s, 4 * MIN(n - row, LANES));
                continue;
            }
            f32v y = CONVERT(s, f32v) * (a->steps[token] * factors.odd);
            if (bias.data) y += load(bias, row, n - row);
            store(out, result * n + row, n - row, y);
        }
    }
}

INLINE const u8* tile_at(const Product* a, i64 k_tile, i64 row_tile) {
    return a->tiles + (k_tile * a->row_tiles + row_tile) * TILE_BYTES;
}

// Asks for one of RUNS parts of a tile, so that the requests are spread between the arithmetic.
#define PART_BYTES (TILE_BYTES / RUNS)
INLINE void prefetch_part(const u8* part) {
    EACH(line, (PART_BYTES + 63) / 64) __builtin_prefetch(part + 64 * line);
}

// For one token, w8 is not worth gathering into bytes. x is split into even and odd columns
// instead: as 16-bit integers or, to meet a sum's high byte, as high bytes over a 0.
#define BY_HIGH_BYTES ((AVX512 || NEON) && !SIGNED_LEVELS)

typedef struct {
    u16v halves[2][TILE_QUADS / LANES];
} SplitBlock;

INLINE void split_x(const i8* x, SplitBlock* into) {
    EACH(v, TILE_QUADS / LANES) {
        const i16v quads = READ(i16v, x + 4 * LANES * v);
        into->halves[0][v] = (u16v)(BY_HIGH_BYTES ? quads << 8 : quads << 8 >> 8);
        into->halves[1][v] = (u16v)(BY_HIGH_BYTES ? quads >> 8 << 8 : quads >> 8);
    }
}

INLINE i16v as_halves(u16v w) { return SIGNED_LEVELS ? (i16v)w : (i16v)w >> 8; }

INLINE i32v dot_pair(i32v sum, u16v w, i32v x) {
    if (BY_HIGH_BYTES) return dot(sum, (i32v)w, x);
    return dot_halves(sum, as_halves(w), (i16v)x);
}

// A prefetch cursor. It takes one part of each of some K tiles in turn, and then their next part.
typedef struct {
    const u8* part;
    i64 pitch, tile, tiles;
} Ahead;

INLINE void advance(Ahead* ahead) {
    prefetch_part(ahead->part + ahead->tile * ahead->pitch);
    if (++ahead->tile == ahead->tiles) ahead->tile = 0, ahead->part += PART_BYTES;
}

// w8 . qx, with any excess, for the rows of a tile in vector v.
INLINE i32v multiply_rows(const u8* tile, int v, f32v factors, const SplitBlock* x, Ahead* ahead) {
    const Terms terms = terms_of(tile, v * LANES, factors);
    const HighBits high = high_bits_of(tile, v * LANES);
    i32v chains[4] = {};
    EACH(run, RUNS) {
        u16v quads[RUN_QUADS][2];
        if (v == run * TILE_VECTORS / RUNS) advance(ahead);
        fold_run(tile, v * LANES, run, &terms, &high, quads);
        EACH(q, RUN_QUADS)
            EACH(odd, 2) {
                const i32v xs =
                    broadcast_quad((const i8*)x->halves[odd] + run * RUN_COLUMNS + 4 * q);
                i32v* chain = &chains[AVX512 || NEON ? q % 2 * 2 + odd : 0];
                *chain = dot_pair(*chain, quads[q][odd], xs);
            }
    }
    return chains[0] + chains[1] + chains[2] + chains[3];
}

OUTLINE void multiply_one(const Product* a, i64 result, i64 row_tile, i64 count) {
    const i64 block = result / a->results_per_token * a->k_tiles;
    i32v sums[CHUNK_TILES][TILE_VECTORS];
    f32v factors[CHUNK_TILES][TILE_VECTORS];
    for (i64 t = 0; t < count; ++t) {
        read_factors(a, row_tile + t, factors[t]);
        EACH(v, TILE_VECTORS) sums[t][v] = 0;
    }
    const i64 together = ceil_div(a->k_tiles, ceil_div(a->k_tiles, STREAMS));
    for (i64 start = 0; start < a->k_tiles; start += together) {
        const i64 streams = MIN(a->k_tiles - start, together);
        SplitBlock x[STREAMS];
        for (i64 k = 0; k < streams; ++k)
            split_x(a->codes + (block + start + k) * TILE_COLUMNS, &x[k]);
        for (i64 t = 0; t < count; ++t) {
            // After the chunk's last K tiles come the first of the next chunk.
            const bool turns = t + 1 == count, ends = start + streams == a->k_tiles;
            const u8* next = !turns ? tile_at(a, start, row_tile + t + 1)
                             : ends ? tile_at(a, 0, row_tile + t + 1)
                                    : tile_at(a, start + streams, row_tile);
            Ahead ahead = {next, a->row_tiles * TILE_BYTES, 0, streams};
            ROLLED for (i64 k = 0; k < streams; ++k) ROLLED
                for (int v = 0; v < TILE_VECTORS; ++v) {
                    const u8* tile = tile_at(a, start + k, row_tile + t);
                    sums[t][v] += multiply_rows(tile, v, factors[t][v], &x[k], &ahead) *
                                  a->multipliers[block + start + k];
                }
        }
    }
    finish(a, result, row_tile, count, sums[0], BY_HIGH_BYTES);
}

// AVX2's product of bytes saturates unless x's signs move to w, which takes as long as a second
// product. So there the panel has 16-bit integers, and x is split as it is for one token.
#define PANEL_WORDS (TILE_QUADS * (AVX2 ? 2 : 1))
typedef i32v Panel[PANEL_VECTORS][PANEL_WORDS];

OUTLINE void fold_tile(const u8* tile, const u8* ahead, const f32v factors[TILE_VECTORS],
                       i32v into[TILE_VECTORS][PANEL_WORDS]) {
    ROLLED for (int v = 0; v < TILE_VECTORS; ++v) {
        const Terms terms = terms_of(tile, v * LANES, factors[v]);
        const HighBits high = high_bits_of(tile, v * LANES);
        EACH(run, RUNS) {
            u16v quads[RUN_QUADS][2];
            if (v == run * TILE_VECTORS / RUNS) prefetch_part(ahead + run * PART_BYTES);
            fold_run(tile, v * LANES, run, &terms, &high, quads);
            EACH(q, RUN_QUADS) {
                i32v* words = &into[v][run * RUN_QUADS + q];
                if (!AVX2) *words = as_bytes(quads[q]);
                EACH(odd, 2 * AVX2) words[odd * TILE_QUADS] = (i32v)as_halves(quads[q][odd]);
            }
        }
    }
}

// Adds one block of x, for `tokens` tokens. `blocks` has the number of each one's first.
INLINE void multiply_group(const Product* a, const Panel panel, const i64* blocks, i64 k,
                           int tokens, i32v sums[][PANEL_VECTORS]) {
    i32v dots[GROUP_TOKENS][PANEL_VECTORS] = {};
    const i8* x[GROUP_TOKENS];
    SplitBlock split[GROUP_TOKENS];
    EACH(i, tokens) {
        x[i] = a->codes + (blocks[i] + k) * TILE_COLUMNS;
        if (AVX2) split_x(x[i], &split[i]), x[i] = (const i8*)&split[i];
        EACH(line, 2) __builtin_prefetch(a->codes + (blocks[i + tokens] + k) * TILE_COLUMNS + 64 * line);
    }
    UNROLL_BY(AVX2 ? 4 : 2) for (int q = 0; q < PANEL_WORDS; ++q)
        EACH(i, tokens) {
            const i32v xs = broadcast_quad(x[i] + 4 * q);
            EACH(v, PANEL_VECTORS) {
                dots[i][v] = AVX2 ? dot_halves(dots[i][v], (i16v)panel[v][q], (i16v)xs)
                                  : dot(dots[i][v], panel[v][q], xs);
            }
        }
    EACH(i, tokens)
        EACH(v, PANEL_VECTORS) sums[i][v] += dots[i][v] * a->multipliers[blocks[i] + k];
}

// For at most FOLDED_BLOCK_TOKENS rows of the result, and at most a panel's tiles.
OUTLINE void multiply_several(const Product* a, const i64* results, i64 tokens, i64 row_tile,
                              i64 count) {
    Panel panel;
    i32v sums[FOLDED_BLOCK_TOKENS + WIDEST_GROUP][PANEL_VECTORS];
    f32v factors[PANEL_TILES][TILE_VECTORS];
    // The last token is repeated, for a last group that is not full and for its prefetches.
    i64 blocks[FOLDED_BLOCK_TOKENS + 2 * WIDEST_GROUP];
    for (i64 i = 0; i < tokens + 2 * WIDEST_GROUP; ++i) {
        const i64 result = results[MIN(i, tokens - 1)];
        blocks[i] =
            (a->results_per_token > 1 ? result / a->results_per_token : result) * a->k_tiles;
    }
    __builtin_memset(sums, 0, (tokens + WIDEST_GROUP) * sizeof sums[0]);
    if (count < PANEL_TILES) __builtin_memset(panel, 0, sizeof panel);
    for (i64 t = 0; t < count; ++t) read_factors(a, row_tile + t, factors[t]);

    for (i64 k = 0; k < a->k_tiles; ++k) {
        for (i64 t = 0; t < count; ++t) {
            const u8* ahead = k + 1 < a->k_tiles ? tile_at(a, k + 1, row_tile + t)
                                                 : tile_at(a, 0, row_tile + count + t);
            fold_tile(tile_at(a, k, row_tile + t), ahead, factors[t], panel + t * TILE_VECTORS);
        }
#if AMX
        if (tokens > GROUP_TOKENS) {
            multiply_matrices(panel, a->codes + k * TILE_COLUMNS, a->multipliers + k, blocks,
                              tokens, sums);
            continue;
        }
#endif
        i64 i = 0;
        for (; i + GROUP_TOKENS <= tokens; i += GROUP_TOKENS)
            multiply_group(a, panel, blocks + i, k, GROUP_TOKENS, sums + i);
        for (; i < tokens; i += 2) multiply_group(a, panel, blocks + i, k, 2, sums + i);
    }
    for (i64 i = 0; i < tokens; ++i) finish(a, results[i], row_tile, count, sums[i], true);
}

static void multiply(const Product* a, const i64* results, i64 tokens, i64 first, i64 end) {
#if AMX
    if (tokens > GROUP_TOKENS) take_matrices();
#endif
    const i64 step = tokens == 1 ? CHUNK_TILES : PANEL_TILES;
    for (i64 t = first; tokens && t < end; t += step) {
        if (tokens == 1)
            multiply_one(a, results[0], t, MIN(end - t, step));
        else
            multiply_several(a, results, tokens, t, MIN(end - t, step));
    }
#if AMX
    if (tokens > GROUP_TOKENS) release_matrices();
#endif
}

// An item is a row tile, for one block of the tokens.
KERNEL(product, Product) {
    for (i64 block = first / a->row_tiles; block * a->row_tiles < end; ++block) {
        const i64 start = block * a->row_tiles, result = block * a->block_results;
        const i64 tokens = MIN(a->results - result, a->block_results);
        i64 results[FOLDED_BLOCK_TOKENS];
        ROLLED for (i64 i = 0; i < tokens; ++i)
            results[i] = result + i;
        multiply(a, results, tokens, MAX(first - start, 0), MIN(end - start, a->row_tiles));
    }
}

// An item is a row tile of one expert. One more expert stands for those that do not exist.
KERNEL(grouped_product, Product) {
    for (i64 expert = first / a->row_tiles; expert * a->row_tiles < end; ++expert) {
        const i64 start = expert * a->row_tiles;
        const i64 from = MAX(first - start, 0), to = MIN(end - start, a->row_tiles);
        Product own = *a;
        own.tiles += start * a->k_tiles * TILE_BYTES, own.rows += 2 * TILE_ROWS * start;
        if (own.bias.data) own.bias.data += expert * a->n * size_of(own.bias.dtype);
        i64 results[FOLDED_BLOCK_TOKENS], tokens = 0;
        for (i64 result = 0; result < a->results; ++result) {
            if (MIN((u32)a->experts[result], a->expert_count) != expert) continue;
            if (expert < a->expert_count)
                results[tokens++] = result;
            else
                for (i64 row = from * TILE_ROWS; row < to * TILE_ROWS; row += LANES)
                    store(a->out, result * a->n + row, a->n - row, NAN);
            if (tokens == FOLDED_BLOCK_TOKENS)
                multiply(&own, results, tokens, from, to), tokens = 0;
        }
        multiply(&own, results, tokens, from, to);
    }
}
