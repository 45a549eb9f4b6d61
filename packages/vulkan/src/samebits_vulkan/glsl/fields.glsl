// Loads and stores any field of any format, from the pieces that the spec lists.
//
// An `index` counts a field's values, padding included, from the start of its window, which is the
// start of a record. A shader that moves runs of codes defines RUN, a multiple of 8.

uint width_of(Piece p) { return max(p.bits / 8u, 1u); }
uint bit_of(Piece p, uint i) { return p.lane_bit + i / p.run % p.lanes * p.lane_step; }

// The byte at which a piece has its part of value `index`.
uint byte_of(Field f, Piece p, uint index) {
    uint i = index % f.record_values - p.first, record = index / f.record_values * f.record_bytes;
    return record + p.byte + (i / (p.run * p.lanes) * p.run + i % p.run) * width_of(p);
}

// The bits of one value. Byte by byte, since a plane of records is aligned to bytes only.
uint load_field(uint slot, Field f, uint index) {
    uint bits = 0u;
    if (f.piece_count == 0u) bits = load_item(slot, ITEM_BYTES(f.dtype), index);
    UNROLL for (uint n = 0u; n < MOST_PIECES; ++n) {
        Piece p = f.pieces[n];
        uint i = index % f.record_values - p.first;
        if (n < f.piece_count && i < p.count) {
            uint stored = 0u;
            UNROLL for (uint b = 0u; b < width_of(p); ++b) {
                stored |= load_item(slot, 1u, byte_of(f, p, index) + b) << 8u * b;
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
            UNROLL for (uint b = 0u; b < width_of(p); ++b) {
                store_bits(slot, byte_of(f, p, index) + b, stored >> 8u * b,
                           mask >> 8u * b & 0xffu);
            }
        }
    }
}

#ifdef RUN
// How many neighbouring codes share a byte, such as two nibbles.
uint sharing(Piece p) { return p.run == 1u ? p.lanes : 1u; }

// Whether a run's bytes are aligned if the plane is. They are not in ggml's records of 34 bytes.
bool keeps_alignment(Field f, Piece p) {
    uint bytes = RUN / sharing(p);
    return bytes >= 4u && (f.record_bytes == 1u || (f.record_bytes | p.byte) % bytes == 0u);
}

// The RUN codes from `index`, a multiple of RUN within its line, of which `valid` exist.
void load_codes(uint slot, Field f, uint index, uint valid, out uint codes[RUN]) {
    uvec4 plain = uvec4(0u);
    if (f.piece_count == 0u) plain = load_chunk(slot, index, RUN, valid);
    UNROLL for (uint i = 0u; i < RUN; ++i)
        codes[i] = get_item(plain, 8u, i);
    UNROLL for (uint n = 0u; n < MOST_PIECES; ++n) {
        Piece p = f.pieces[n];
        if (n < f.piece_count) {
            uint offset = byte_of(f, p, index), bytes = RUN / sharing(p);
            uint valid_bytes = CEIL_DIV(valid, sharing(p));
            uvec4 chunk = keeps_alignment(f, p) ? load_chunk(slot, offset, bytes, valid_bytes)
                                                : load_unaligned(slot, offset, bytes, valid_bytes);
            // One shift serves the four codes of a word.
            if (sharing(p) == 1u) chunk >>= bit_of(p, index % f.record_values);
            UNROLL for (uint i = 0u; i < RUN; ++i) {
                uint bit = 8u * (i / sharing(p)) + (sharing(p) == 1u ? 0u : bit_of(p, i));
                codes[i] |= (chunk[bit / 32u] >> bit % 32u & low_bits(p.bits)) << p.shift;
            }
        }
    }
}

// The inverse. A byte that a valid code shares with its neighbours is stored whole.
void store_codes(uint slot, Field f, uint index, uint valid, uint codes[RUN]) {
    if (f.piece_count == 0u) {
        uvec4 chunk = uvec4(0u);
        UNROLL for (uint i = 0u; i < RUN; ++i)
            put_item(chunk, 8u, i, codes[i]);
        store_chunk(slot, index, RUN, chunk, valid);
    }
    UNROLL for (uint n = 0u; n < MOST_PIECES; ++n) {
        Piece p = f.pieces[n];
        if (n < f.piece_count) {
            uvec4 chunk = uvec4(0u);
            UNROLL for (uint i = 0u; i < RUN; ++i) {
                uint bit = 8u * (i / sharing(p)) + (sharing(p) == 1u ? 0u : bit_of(p, i));
                chunk[bit / 32u] |= (codes[i] >> p.shift & low_bits(p.bits)) << bit % 32u;
            }
            uint offset = byte_of(f, p, index), valid_bytes = CEIL_DIV(valid, sharing(p));
            if (p.bits * sharing(p) < 8u) {
                uint lane = bit_of(p, index % f.record_values);
                store_unaligned(slot, offset, chunk << lane, valid_bytes, low_bits(p.bits) << lane);
            } else if (slot == STAGE || !keeps_alignment(f, p)) {
                store_unaligned(slot, offset, chunk, valid_bytes, 0xffu);
            } else {
                store_chunk(slot, offset, RUN / sharing(p), chunk, valid_bytes);
            }
        }
    }
}
#endif
