// Reading the codes of whole records by way of shared memory, for dequantize.
//
// Within ggml's records the codes are badly aligned. A workgroup's records are adjacent, though, so
// it loads them wide. A thread then puts its codes together a word at a time.

const uint TURN_BYTES = STAGED ? THREADS * RUN / CODE_RECORD_VALUES * CODE_RECORD_BYTES : 0u;
const uint STAGED_BYTES = RUNS * TURN_BYTES, STAGED_TURNS = STAGED_BYTES / (16u * THREADS) + 1u;
// The spare word is read with the last codes, and none of its bits are used.
shared uint staged[CEIL_DIV(STAGED_BYTES, 16u) * 4u + 1u];

uvec4 fetched[STAGED_TURNS];

uint fetched_at(uint turn) { return 16u * (turn * THREADS + gl_LocalInvocationIndex); }

void fetch_records() {
    uint start = gl_WorkGroupID.x * STAGED_BYTES;
    uint bytes =
        valid_items(start, line_elems / CODE_RECORD_VALUES * CODE_RECORD_BYTES, STAGED_BYTES);
    UNROLL for (uint turn = 0u; turn < STAGED_TURNS; ++turn) {
        uint at = fetched_at(turn);
        fetched[turn] = load_any_chunk(CODE, start + at, 16u, valid_items(at, bytes, 16u));
    }
}

// A barrier must come between this and `staged_codes`.
void share_records() {
    UNROLL for (uint turn = 0u; turn < STAGED_TURNS; ++turn) {
        if (fetched_at(turn) < STAGED_BYTES) {
            UNROLL for (uint i = 0u; i < 4u; ++i)
                staged[fetched_at(turn) / 4u + i] = fetched[turn][i];
        }
    }
}

// A piece's part of codes 4 * word to 4 * word + 3 of this thread's run, one to each byte. Turns
// are whole words apart, so all else is the same in each.
uint staged_part(Piece p, uint turn, uint word) {
    uint index = gl_LocalInvocationIndex * RUN, byte = byte_of(CODE_FIELD, p, index);
    uint at = byte / 4u + turn * (TURN_BYTES / 4u), skew = byte % 4u * 8u;
    uint mask = low_bits(p.bits) * 0x01010101u;
    if (sharing(p) == 1u) {
        uint bytes = (staged[at + word] >> skew) + staged[at + word + 1u] * rest_left(1u, skew);
        return bytes >> bit_of(p, index % CODE_RECORD_VALUES) & mask;
    }
    uint bits = staged[at] >> skew, part = 0u;
    // The product has four copies of the bits, each 7 further up.
    if (sharing(p) == RUN && p.lane_step == 1u)
        return (bits >> 4u * word & 0xfu) * 0x00204081u & mask;
    bits += staged[at + 1u] * rest_left(1u, skew);
    UNROLL for (uint i = 4u * word; i < 4u * word + 4u; ++i)
        part |= (bits >> 8u * (i / sharing(p)) + bit_of(p, i) & low_bits(p.bits)) << i % 4u * 8u;
    return part;
}

// Odd codes are left one byte up, which saves shifting them.
uint code_bit(uint i) { return STAGED ? i % 2u * 8u : 0u; }

void staged_codes(uint turn, out uint codes[RUN]) {
    Field f = CODE_FIELD;
    UNROLL for (uint word = 0u; word < RUN / 4u; ++word) {
        uint four = 0u;
        UNROLL for (uint n = 0u; n < MOST_PIECES; ++n) {
            if (n < f.piece_count)
                four |= staged_part(f.pieces[n], turn, word) << f.pieces[n].shift;
        }
        UNROLL for (uint i = 0u; i < 4u; ++i)
            codes[4u * word + i] = four >> i / 2u * 16u & 0xffu << code_bit(i);
    }
}
