// matmul and slice_sums (spec/operations/matmul.yaml), on the stored planes. An item is MATMUL_ROWS
// rows of the weight, for a block of tokens.
//
// Each lane has a row, so the terms of a sum are added in the spec's order. A unit of columns is
// unpacked once for the whole block of tokens.
#include "scales.h"

#define UNIT_QUADS (UNIT_ELEMS / 4)
#define SHORTEST_X_BLOCK 32
#define MOST_BLOCKS (UNIT_ELEMS / SHORTEST_X_BLOCK)

typedef struct {
    Tensor w;
    const i32* columns;
    const i8* x_codes;
    const float *x_scales, *x_sums;
    Floats bias, out;
    i64 tokens, n, k, x_pitch, x_block;
    i64 row_codes, row_pitch;  // From one row to the next: in codes, and in elements of blocks.
    i64 terms;                 // For each block of x: 2 if it can meet two sub-blocks.
    i64 gives_slices, slices, edges[SLICES + 1];
} Product;

// A level outside its term's columns is 0.
typedef struct {
    i32v levels[2][UNIT_QUADS];
    f32v dw[2][MOST_BLOCKS], mw[2][MOST_BLOCKS];
    i32v is_there[2][MOST_BLOCKS];
} Unit;

// matmul.floor.
INLINE float read_factor(float factor) {
    return is_finite(factor) ? floored_one(factor, FACTOR_FLOOR) : NAN;
}

// A row's codes or table entries for a unit's columns, and zeros after them.
INLINE void read_row(const Product* a, i64 row, i64 start, i64 count, i8* levels) {
    u8 buffer[UNIT_ELEMS + 2 * CODE.record_values], *codes = buffer;
    if (GROUP.bits && a->columns)
        for (i64 i = 0; i < count; ++i)
            codes[i] = value_at(CODE, &a->w, row * a->row_codes + a->columns[start + i]);
    else
        codes = unpack(CODE, &a->w, row * a->row_codes + start, count, buffer);
    for (i64 i = 0; i < count; i += 4 * LANES) {
        const i32v quads = READ(i32v, codes + i);
        WRITE(levels + i, TABLE_SIZE ? lookup(LEVELS, quads & 0x0f0f0f0f) : quads);
    }
}

OUTLINE void read_unit(const Product* a, i64 first_row, i64 start, i64 count, Unit* unit) {
    i8 levels[2][LANES][UNIT_ELEMS], own[UNIT_ELEMS];
    const i64 size = a->w.sub_block_elems, x_block = a->x_block;
    ROLLED for (int lane = 0; lane < LANES; ++lane) {
        const i64 row = MIN(first_row + lane, a->n - 1), element = row * a->row_pitch + start;
        read_row(a, row, start, count, own);
        i64 index = WHOLE_ROW ? 0 : element / size, offset = element - index * size;
        for (i64 b = 0, at = 0; at < count; ++b, at += x_block) {
            const i64 length = MIN(count - at, x_block);
            const i64 split = WHOLE_ROW ? length : MIN(size - offset, length);  // matmul.overlap
            for (int term = 0; term < a->terms; ++term) {
                const int from = term ? split : 0, to = term ? length : split;
                const i64 sub_block = index + (term && from < to);
                const char zero = zero_at(&a->w, sub_block);
                ROLLED for (int i = 0; i < x_block; i += 16) {
                    typedef VECTOR(u8, 16) Bytes;
                    const Bytes column =
                        (Bytes){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
                    const Bytes level = READ(Bytes, own + at + i) - (u8)zero;
                    WRITE(&levels[term][lane][at + i],
                          column + (u8)(i - from) < (u8)(to - from) ? level : 0);
                }
                if (WHOLE_ROW) continue;
                unit->is_there[term][b][lane] = -(from < to);
                unit->dw[term][b][lane] = read_factor(scale_at(&a->w, sub_block) * PRODUCT_FACTOR);
                unit->mw[term][b][lane] = minimum_at(&a->w, sub_block);
            }
            for (offset += x_block; !WHOLE_ROW && offset >= size; offset -= size) ++index;
        }
    }
    for (int term = 0; term < a->terms; ++term) ROLLED
        for (i64 at = 0; at < ceil_div(count, x_block) * x_block; at += 16) {
            i32v words[4];
            transpose(&levels[term][0][at], UNIT_ELEMS, words);
            EACH(i, 4) unit->levels[term][at / 4 + i] = words[i] ^ W_BIASES;
        }
}

// The integer sums of one block of x, whose length is a multiple of the shortest.
INLINE i32v block_dot(const i32v* levels, const i8* x, i64 length) {
    i32v chains[4] = {};
    VECTOR(i16, SHORTEST_X_BLOCK) x_sums = 0;
    ROLLED for (i64 at = 0; at < length; at += SHORTEST_X_BLOCK) {
        EACH(q, SHORTEST_X_BLOCK / 4) {
            chains[q % 4] = dot(chains[q % 4], levels[at / 4 + q], broadcast_quad(x + at + 4 * q));
        }
        x_sums +=
            CONVERT(READ(VECTOR(i8, SHORTEST_X_BLOCK), x + at), VECTOR(i16, SHORTEST_X_BLOCK));
    }
    return chains[0] + chains[1] + chains[2] + chains[3] - W_BIAS * __builtin_reduce_add(x_sums);
}

// matmul.term, for each term of a unit in turn.
INLINE f32v add_terms(const Product* a, const Unit* unit, i64 token, i64 start, i64 count,
                      f32v total) {
    const i64 at = token * a->x_pitch + start, first_block = at >> __builtin_ctzll(a->x_block);
    for (i64 b = 0, column = 0; column < count; ++b, column += a->x_block) {
        const float dx = read_factor(a->x_scales[first_block + b]);
        for (int term = 0; term < a->terms; ++term) {
            const i32v sum =
                block_dot(unit->levels[term] + column / 4, a->x_codes + at + column, a->x_block);
            f32v value =
                CONVERT(sum, f32v) * (unit->is_there[term][b] ? unit->dw[term][b] * dx : 0.0f);
            if (MINIMUM.bits) value -= unit->mw[term][b] * read_factor(a->x_sums[first_block + b]);
            total += value;
        }
    }
    return total;
}

static void sum_by_blocks(const Product* a, i64 row, i64 first_token, i64 tokens) {
    f32v totals[MATMUL_TOKENS] = {}, sums[MATMUL_TOKENS];
    Unit unit;
    for (i64 slice = 0; slice < a->slices; ++slice) {  // matmul.order
        for (i64 t = 0; t < tokens; ++t) sums[t] = 0;
        for (i64 start = a->edges[slice]; start < a->edges[slice + 1]; start += UNIT_ELEMS) {
            const i64 count = MIN(a->edges[slice + 1] - start, UNIT_ELEMS);
            read_unit(a, row, start, count, &unit);
            for (i64 t = 0; t < tokens; ++t)
                sums[t] = add_terms(a, &unit, first_token + t, start, count, sums[t]);
        }
        for (i64 t = 0; t < tokens; ++t) {
            totals[t] += sums[t];
            const i64 at = ((first_token + t) * a->slices + slice) * a->n + row;
            if (a->gives_slices) store(a->out, at, a->n - row, sums[t]);
        }
    }
    for (i64 t = 0; t < tokens && !a->gives_slices; ++t) {
        if (a->bias.data) totals[t] += load(a->bias, row, a->n - row);
        store(a->out, (first_token + t) * a->n + row, a->n - row, totals[t]);
    }
}

static void sum_whole_rows(const Product* a, i64 row, i64 first_token, i64 tokens) {
    i32v sums[MATMUL_TOKENS] = {};
    Unit unit;
    for (i64 start = 0; start < a->k; start += UNIT_ELEMS) {
        const i64 count = MIN(a->k - start, UNIT_ELEMS);
        read_unit(a, row, start, count, &unit);
        for (i64 t = 0; t < tokens; ++t)
            for (i64 column = 0; column < count; column += a->x_block) {
                const i8* x = a->x_codes + (first_token + t) * a->x_pitch + start + column;
                i8 tail[UNIT_ELEMS];  // This x is not padded. What follows it here meets zeros.
                if (count - column < a->x_block) copy_bytes(tail, x, count - column), x = tail;
                sums[t] += block_dot(unit.levels[0] + column / 4, x, a->x_block);
            }
    }
    f32v absmax;
    ROLLED for (int lane = 0; lane < LANES; ++lane) {
        const i64 index = MIN(row + lane, a->n - 1) * SCALE_STRIDE;
        absmax[lane] = read_factor(load_one(float_place(SCALE, &a->w, index), 0));
    }
    const i64 dtype = a->out.dtype;
    for (i64 t = 0; t < tokens; ++t) {  // matmul.whole_row_output
        const float x_absmax = read_factor(a->x_scales[first_token + t]);
        f32v y =
            upcast(downcast(absmax * (x_absmax * (CONVERT(sums[t], f32v) * PRODUCT_FACTOR)), dtype),
                   dtype);
        if (a->bias.data) y += upcast(downcast(load(a->bias, row, a->n - row), dtype), dtype);
        store(a->out, (first_token + t) * a->n + row, a->n - row, y);
    }
}

KERNEL(product, Product) {
    const i64 groups = ceil_div(a->n, MATMUL_ROWS);
    for (i64 item = first; item < end; ++item) {
        const i64 token = item / groups * MATMUL_TOKENS, start = item % groups * MATMUL_ROWS;
        const i64 tokens = MIN(a->tokens - token, MATMUL_TOKENS);
        for (i64 row = start; row < MIN(start + MATMUL_ROWS, a->n); row += LANES)
            (WHOLE_ROW ? sum_whole_rows : sum_by_blocks)(a, row, token, tokens);
    }
}
