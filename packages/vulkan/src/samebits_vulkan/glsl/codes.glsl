// Loads and stores a run of codes, as fields.glsl does one value. RUN is a multiple of 8.

// How many neighbouring codes share a byte, such as two nibbles.
uint sharing(Piece p) { return p.run == 1u ? p.lanes : 1u; }

// Whether each code has one bit, in the order of the codes.
bool is_bit_string(Piece p) { return sharing(p) == 8u && p.lane_step == 1u; }

// The bytes that a run has in a piece. It lies within one lane of those, or fills them all.
uint run_bytes(Piece p) { return RUN <= p.run ? RUN : RUN / p.lanes; }

// Whether a run's bytes are aligned if the plane is. They are not in ggml's records of 34 bytes.
bool keeps_alignment(Field f, Piece p) {
    uint bytes = min(run_bytes(p), 16u);
    return bytes >= 4u && (f.record_bytes == 1u || (f.record_bytes | p.byte) % bytes == 0u);
}

// The RUN codes from `index`, a multiple of RUN within its line, of which `valid` exist. RUN is at
// most 16 here.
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

// Codes `i` to `i + 3`, one to each byte. Only a signed one has other bits to mask.
uint four_codes(uint codes[RUN], uint i) {
    uint four = 0u;
    UNROLL for (uint j = 0u; j < 4u; ++j) {
        uint code = codes[i + j];
        four = CODE_DTYPE == INT8 ? four | (code & 0xffu) << 8u * j : four + (code << 8u * j);
    }
    return four;
}

// Where in its run's bytes a piece has code `i`. A run within one lane is put at bit 0.
uint bit_in_run(Piece p, uint i) {
    return RUN <= p.run ? 8u * i : 8u * (i / (p.run * p.lanes) * p.run + i % p.run) + bit_of(p, i);
}

// The bits of each of those bytes that the run has.
uint run_mask(Piece p) {
    uint mask = 0u;
    UNROLL for (uint lane = 0u; lane < 8u; ++lane) {
        if (lane < p.lanes) mask |= low_bits(p.bits) << bit_of(p, lane * p.run);
    }
    return RUN <= p.run ? low_bits(p.bits) : mask;
}

// The 16 of a run's bytes in a piece from byte `done` on. Four codes go at a time where they can.
uvec4 pack_piece(Field f, Piece p, uint codes[RUN], uint done) {
    uvec4 chunk = uvec4(0u);
    UNROLL for (uint i = 0u; i < RUN; i += 4u) {
        uint four = four_codes(codes, i), at = bit_in_run(p, i), part = 0u;
        if (f.piece_count > 1u) four = four >> p.shift & low_bits(p.bits) * EACH_BYTE;
        if (sharing(p) == 1u) {
            part = four << at % 32u;
        } else if (is_bit_string(p)) {
            // The product brings the four bits together at its top.
            part = four * 0x10204080u >> 28u << at % 32u;
        } else {
            UNROLL for (uint j = 0u; j < 4u; ++j) {
                uint own = f.piece_count > 1u ? four >> 8u * j & 0xffu : codes[i + j];
                part += own << bit_in_run(p, i + j) % 32u;
            }
        }
        if (at / 128u == done / 16u) chunk[at / 32u % 4u] += part;
    }
    return chunk;
}

// The inverse of `load_codes`. A byte that a valid code shares with its neighbours is stored whole.
void store_codes(uint slot, Field f, uint index, uint valid, uint codes[RUN]) {
    UNROLL for (uint done = 0u; done < RUN; done += 16u) {
        if (f.piece_count == 0u) {
            uvec4 chunk = uvec4(0u);
            uint bytes = min(RUN, 16u);
            UNROLL for (uint i = 0u; i < bytes; ++i)
                put_item(chunk, 8u, i, codes[done + i]);
            store_chunk(slot, index + done, bytes, chunk, valid_items(done, valid, bytes));
        }
        UNROLL for (uint n = 0u; n < MOST_PIECES; ++n) {
            Piece p = f.pieces[n];
            if (n >= f.piece_count || done >= run_bytes(p)) continue;
            uint lane = RUN <= p.run ? bit_of(p, index % f.record_values) : 0u;
            uint offset = byte_of(f, p, index) + done, bytes = min(run_bytes(p), 16u);
            uint valid_bytes = valid_items(done, CEIL_DIV(valid, sharing(p)), bytes);
            uint mask = run_mask(p);
            uvec4 chunk = pack_piece(f, p, codes, done) << lane;
            if (slot == STAGE)
                store_to_stage(offset, bytes, chunk);
            else if (mask == 0xffu && keeps_alignment(f, p))
                store_chunk(slot, offset, bytes, chunk, valid_bytes);
            else
                store_unaligned(slot, offset, chunk, valid_bytes, mask << lane);
        }
    }
}
