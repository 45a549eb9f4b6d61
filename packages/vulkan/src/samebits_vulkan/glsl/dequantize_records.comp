#version 450
// dequantize, for one line of records that hold every field, as ggml's do.
//
// Within a record the fields are badly aligned. A workgroup's records are adjacent, though, so it
// loads them wide into shared memory, and waits for the device's memory only that once. There it
// works out each sub-block's factors, and then its threads take a run each, in turns.
#include "types.glsl"

CONSTANT(1) uint RUNS = 1u;

#define RUN DEQUANTIZE_RUN_ELEMS
const uint TURN_ELEMS = THREADS * RUN, STAGE_ELEMS = RUNS * TURN_ELEMS;
const uint TURN_BYTES = TURN_ELEMS / CODE_RECORD_VALUES * CODE_RECORD_BYTES;
const uint STAGE_BYTES = RUNS * TURN_BYTES, STAGE_TURNS = CEIL_DIV(STAGE_BYTES, 16u * THREADS);
// The spare word is read with the last codes, and none of its bits are used.
#define STAGE_WORDS SHARED_WORDS(CEIL_DIV(STAGE_BYTES, 16u) * 4u + 1u)

#define EACH_INPUT(DO) DO(0, CODE) DO(1, LOOKUP)
#define EACH_OUTPUT(DO) DO(2, OUT)
#define ARGUMENTS uint line_elems
#include "memory.glsl"
#include "floats.glsl"
#include "fields.glsl"
#include "codes.glsl"
#include "scales.glsl"

// Every field is read from the stage. Records have no nested scales and no row scales.
const uint SCALE = STAGE, SUB_SCALE = STAGE, MINIMUM = STAGE, SUB_MINIMUM = STAGE;
const uint ZERO_POINT = STAGE, NESTED_SCALE = STAGE, NESTED_OFFSET = STAGE, skipped_blocks = 0u;
const uint ROW_SCALE = STAGE;
const uint SPANS = STAGE_ELEMS / SUB_BLOCK_ELEMS;
// Odd codes are left one byte up, which saves shifting them.
const uint ODD_CODE_BIT = 8u;
#include "decoders.glsl"

layout(local_size_x = THREADS) in;

// Past the end of the line they are zeros, which are decoded and never stored.
void stage_records() {
    uint start = gl_WorkGroupID.x * STAGE_BYTES, own = 16u * gl_LocalInvocationIndex;
    uint bytes = min(line_elems / CODE_RECORD_VALUES * CODE_RECORD_BYTES - start, STAGE_BYTES);
    uvec4 chunks[STAGE_TURNS];
    UNROLL for (uint turn = 0u; turn < STAGE_TURNS; ++turn) {
        uint at = turn * 16u * THREADS + own;
        chunks[turn] = load_any_chunk(CODE, start + at, 16u, valid_items(at, bytes, 16u));
    }
    UNROLL for (uint turn = 0u; turn < STAGE_TURNS; ++turn) {
        uint at = turn * 16u * THREADS + own;
        if (at < STAGE_BYTES) {
            UNROLL for (uint i = 0u; i < 4u; ++i)
                STAGE_1[at / 4u + i] = chunks[turn][i];
        }
    }
}

// Word `word` of the bytes from `byte` on, in a turn's records. Turns are whole words apart, so all
// but a constant is worked out once. With a division in place of the bit field, NVIDIA's compiler
// would add that constant first, and mask every address anew.
uint staged_word(Piece p, uint turn, uint byte, uint word) {
    uint at = bitfieldExtract(byte, 2, 16) + turn * (TURN_BYTES / 4u) + word, skew = byte % 4u * 8u;
    if (sharing(p) == RUN) return STAGE_1[at] >> skew;
    if ((CODE_RECORD_BYTES | p.byte) % 4u == 0u && sharing(p) <= 2u) return STAGE_1[at];
    return (STAGE_1[at] >> skew) + STAGE_1[at + 1u] * rest_left(1u, skew);
}

// A piece's part of codes 4 * word to 4 * word + 3 of this thread's run, one to each byte.
uint part_of_four(Piece p, uint turn, uint word) {
    uint index = gl_LocalInvocationIndex * RUN, mask = low_bits(p.bits) * EACH_BYTE, part = 0u;
    uint bits = staged_word(p, turn, byte_of(CODE_FIELD, p, index), word / sharing(p));
    if (sharing(p) == 1u) {
        part = bits >> bit_of(p, index % CODE_RECORD_VALUES) & mask;
    } else if (is_bit_string(p)) {
        // The product has four copies of the bits, each 7 further up.
        part = (bits >> 4u * word & 0xfu) * 0x00204081u & mask;
    } else {
        UNROLL for (uint i = 4u * word; i < 4u * word + 4u; ++i)
            part |= (bits >> 8u * (i / sharing(p)) + bit_of(p, i) & low_bits(p.bits))
                    << i % 4u * 8u;
    }
    return part << p.shift;
}

void staged_codes(uint turn, out uint codes[RUN]) {
    Field f = CODE_FIELD;
    UNROLL for (uint word = 0u; word < RUN / 4u; ++word) {
        uint four = 0u;
        UNROLL for (uint n = 0u; n < MOST_PIECES; ++n) {
            if (n < f.piece_count) four += part_of_four(f.pieces[n], turn, word);
        }
        UNROLL for (uint i = 0u; i < 4u; ++i)
            codes[4u * word + i] = four >> i / 2u * 16u & 0xffu << i % 2u * ODD_CODE_BIT;
    }
}

void main() {
    uint own = gl_LocalInvocationIndex;
    if (own < TABLE_SIZE) table[own] = load_own_level();
    stage_records();
    barrier();
    UNROLL for (uint done = 0u; done < SPANS; done += THREADS) {
        if (done + own < SPANS) share_factors(done + own, load_factors(0u, done + own));
    }
    barrier();
    UNROLL for (uint turn = 0u; turn < RUNS; ++turn) {
        uint first = gl_WorkGroupID.x * STAGE_ELEMS + turn * TURN_ELEMS + own * RUN;
        uint codes[RUN], bits[RUN];
        Factors f = shared_factors(turn * (SPANS / RUNS) + own / (SUB_BLOCK_ELEMS / RUN));
        staged_codes(turn, codes);
        decode_run(codes, f, bits);
        if (first < line_elems) store_run(first, RUN, bits, is_nan(f.scale));
    }
}
