// A stored tensor's fields, read and written by the pieces that the spec lists. A Field is always a
// constant, so these loops become the shifts and masks of one format.
#pragma once
#include "floats.h"

// As samebits.spec.Piece, with evenly spaced lanes.
typedef struct {
    int byte, count, bits, lanes, first_lane, lane_step, run, first, shift;
} Piece;

// A field that the format lacks has no bits. One that is a whole plane has records of one value.
typedef struct {
    int plane, dtype, bits, record_values, record_bytes, piece_count;
    Piece pieces[3];
} Field;

FIELD_DEFINITIONS

// As samebits.backend.Layout. Planes go by field, and `line_codes` counts a line's padding.
typedef struct {
    u8* planes[FIELD_COUNT];
    i64 line_elems, line_codes, sub_block_elems, line_sub_blocks, matrix_rows, matrix_scale_rows;
} Tensor;

INLINE u8* record_of(Field field, const Tensor* t, u64 index) {
    return t->planes[field.plane] + index / field.record_values * field.record_bytes;
}

// A float field's value lies whole in its record.
INLINE Floats float_place(Field field, const Tensor* t, i64 index) {
    return (Floats){record_of(field, t, index) + field.pieces[0].byte, field.dtype};
}

// One value of at most 8 bits.
INLINE i32 value_at(Field field, const Tensor* t, u64 index) {
    const u8* record = record_of(field, t, index);
    u8 value = 0;
    EACH(p, field.piece_count) {
        const Piece piece = field.pieces[p];
        const u32 own = index % field.record_values - piece.first, turn = own / piece.run;
        if (own >= (u32)piece.count) continue;
        const u8 byte = record[piece.byte + turn / piece.lanes * piece.run + own % piece.run];
        const int lane = piece.first_lane + (int)(turn % piece.lanes) * piece.lane_step;
        value |= (byte >> lane & ((1 << piece.bits) - 1)) << piece.shift;
    }
    return field.dtype == INT8 ? (i8)value : value;
}

// `values` gets the records that hold `count` values from `index` on. It gives the first of those.
INLINE u8* unpack(Field field, const Tensor* t, u64 index, i64 count, u8* restrict values) {
    const u8* restrict records = record_of(field, t, index);
    const i64 skew = index % field.record_values;
    for (i64 r = 0; r < ceil_div(skew + count, field.record_values); ++r)
        EACH(p, field.piece_count) {
            const Piece piece = field.pieces[p];
            EACH(turn, piece.count / piece.run) {
                const u8* from =
                    records + r * field.record_bytes + piece.byte + turn / piece.lanes * piece.run;
                u8* to = values + r * field.record_values + piece.first + turn * piece.run;
                const int lane = piece.first_lane + turn % piece.lanes * piece.lane_step;
                for (int i = 0; i < piece.run; ++i) {
                    const u8 bits = (from[i] >> lane & ((1 << piece.bits) - 1)) << piece.shift;
                    to[i] = piece.shift ? to[i] | bits : bits;
                }
            }
        }
    return values + skew;
}

// Whole records, from the one that starts at `index`. Fields that share bytes are `merged` into
// zeros.
INLINE void pack(Field field, const Tensor* t, i64 index, i64 count, const u8* restrict values,
                 bool merged) {
    u8* restrict records = record_of(field, t, index);
    for (i64 r = 0; r < count / field.record_values; ++r) EACH(p, field.piece_count) {
            const Piece piece = field.pieces[p];
            EACH(cycle, piece.count / piece.run / piece.lanes) {
                u8* to = records + r * field.record_bytes + piece.byte + cycle * piece.run;
                const u8* from = values + r * field.record_values + piece.first +
                                 cycle * piece.lanes * piece.run;
                for (int i = 0; i < piece.run; ++i) {
                    u8 byte = merged ? to[i] : 0;
                    EACH(turn, piece.lanes) {
                        const u8 bits =
                            from[turn * piece.run + i] >> piece.shift & ((1 << piece.bits) - 1);
                        byte |= bits << (piece.first_lane + turn * piece.lane_step);
                    }
                    to[i] = byte;
                }
            }
        }
}
