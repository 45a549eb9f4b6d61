// Loads and stores any field of any format, from the pieces that the spec lists.
//
// An `index` counts a field's values, padding included, from the start of its window, which is the
// start of a record.

uint width_of(Piece p) { return max(p.bits / 8u, 1u); }
uint bit_of(Piece p, uint i) { return p.lane_bit + i / p.run % p.lanes * p.lane_step; }

// The byte at which a piece has its part of value `index`.
uint byte_of(Field f, Piece p, uint index) {
    uint i = index % f.record_values - p.first, record = index / f.record_values * f.record_bytes;
    return record + p.byte + (i / (p.run * p.lanes) * p.run + i % p.run) * width_of(p);
}

// The bytes of a value that one access can take. A plane of records is aligned to bytes only.
uint step_of(uint slot, Field f, Piece p) {
    return slot == STAGE && (f.record_bytes | p.byte) % width_of(p) == 0u ? width_of(p) : 1u;
}

// The bits of one value.
uint load_field(uint slot, Field f, uint index) {
    uint bits = 0u;
    if (f.piece_count == 0u) bits = load_item(slot, ITEM_BYTES(f.dtype), index);
    UNROLL for (uint n = 0u; n < MOST_PIECES; ++n) {
        Piece p = f.pieces[n];
        uint i = index % f.record_values - p.first;
        if (n < f.piece_count && i < p.count) {
            uint stored = 0u;
            uint step = step_of(slot, f, p);
            UNROLL for (uint b = 0u; b < width_of(p); b += step) {
                stored |= load_item(slot, step, (byte_of(f, p, index) + b) / step) << 8u * b;
            }
            bits |= (stored >> bit_of(p, i) & low_bits(p.bits)) << p.shift;
        }
    }
    return bits;
}

void store_field(uint slot, Field f, uint index, uint bits) {
    if (f.piece_count == 0u) store_item(slot, ITEM_BYTES(f.dtype), index, bits);
    UNROLL for (uint n = 0u; n < MOST_PIECES; ++n) {
        Piece p = f.pieces[n];
        uint i = index % f.record_values - p.first;
        if (n < f.piece_count && i < p.count) {
            uint stored = bits >> p.shift << bit_of(p, i), mask = low_bits(p.bits) << bit_of(p, i);
            uint step = step_of(slot, f, p);
            UNROLL for (uint b = 0u; b < width_of(p); b += step) {
                store_bits(slot, byte_of(f, p, index) + b, stored >> 8u * b,
                           mask >> 8u * b & low_bits(8u * step));
            }
        }
    }
}
