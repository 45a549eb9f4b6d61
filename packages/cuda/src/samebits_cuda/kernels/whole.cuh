// Encoding where a block is a whole row or the whole tensor, and x is read twice.
#pragma once
#include "encoders.cuh"

struct Position {
    i64 row, first;
};

DEVICE Position position_in(i64 row_tile, i64 column_tile) {
    return {row_tile * ROWS + threadIdx.x / ROW_THREADS,
            column_tile * TILE_ELEMS + threadIdx.x % ROW_THREADS * RUN};
}

DEVICE float largest_at(const Matrix& m, Position at) {
    float x[RUN];
    load_run(x, m, at.row, at.first, m.lines);
    return largest_magnitude(x);
}

DEVICE void encode_at(u8* plane, const Matrix& m, Position at, float amax) {
    float x[RUN];
    const int valid = load_run(x, m, at.row, at.first, m.lines);
    int codes[RUN] = {};
    if (is_finite(amax) && amax >= BLOCK_FLOOR) encode_symmetric(codes, x, amax);
    store_codes(plane, at.row * m.line_elems + at.first, codes, valid);
}

DEVICE void store_scale(u8* plane, i64 block, float amax) {
    const u32 bits = downcast<Scale::Value>(symmetric_scale(amax));
    store_field<Scale>(plane, block, is_finite(amax) ? bits : NAN_BITS<Scale::Value>);
}
