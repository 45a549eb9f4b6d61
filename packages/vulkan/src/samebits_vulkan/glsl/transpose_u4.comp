#version 450
// transpose_u4: `rows` by `columns` of a matrix of nibbles, with no padding between its rows.
//
// With WORDS, rows are whole aligned words on both sides. A thread then transposes squares of 8 x 8
// nibbles in registers, and a workgroup turns SIDE x SIDE squares in shared memory, so that loads
// and stores are both coalesced. Otherwise a thread gathers one aligned word of the result.
#include "types.glsl"

CONSTANT(0) bool WORDS = false;

#define EACH_INPUT(DO) DO(0, PACKED)
#define EACH_OUTPUT(DO) DO(1, OUT)
// All in nibbles. A window may start one nibble early, and `pad` is 1 if the part ends the tensor
// in the middle of a byte.
#define ARGUMENTS uint rows, columns, pitch, out_pitch, skipped, out_skipped, pad
#include "memory.glsl"

layout(local_size_x = THREADS) in;

const uint SQUARE = 8u, SIDE = TRANSPOSE_SIDE;

shared uint turned[SQUARE][SIDE][SIDE + 1u];  // The padding avoids bank conflicts.

// Swaps the off-diagonal quarters of squares of 8, then 4, then 2 nibbles.
void transpose_square(inout uint square[SQUARE]) {
    UNROLL for (uint level = 0u; level < 3u; ++level) {
        uint side = 4u >> level, low = level == 0u ? 0xffffu
                                       : level == 1u ? 0x00ff00ffu
                                                     : 0x0f0f0f0fu;
        UNROLL for (uint i = 0u; i < SQUARE; ++i) {
            if ((i & side) == 0u) {
                uint upper = square[i], lower = square[i | side];
                square[i] = upper & low | lower << 4u * side & ~low;
                square[i | side] = upper >> 4u * side & low | lower & ~low;
            }
        }
    }
}

void transpose_tile() {
    uint across = gl_LocalInvocationIndex % SIDE, down = gl_LocalInvocationIndex / SIDE;
    uint row_words = columns / SQUARE, out_words = rows / SQUARE,
         row_tiles = CEIL_DIV(row_words, SIDE);
    uint first_word = gl_WorkGroupID.x % row_tiles * SIDE,
         first_out = gl_WorkGroupID.x / row_tiles * SIDE;

    // Past the edges, the last square stands in.
    uint square[SQUARE];
    uint index =
        min(first_out + down, out_words - 1u) * pitch + min(first_word + across, row_words - 1u);
    UNROLL for (uint i = 0u; i < SQUARE; ++i)
        square[i] = load_word(PACKED, index + i * (pitch / SQUARE));
    transpose_square(square);
    UNROLL for (uint i = 0u; i < SQUARE; ++i)
        turned[i][across][down] = square[i];
    barrier();
    if (first_word + down >= row_words || first_out + across >= out_words) return;
    index = (first_word + down) * out_pitch + first_out + across;
    UNROLL for (uint i = 0u; i < SQUARE; ++i) {
        store_item(OUT, 4u, index + i * (out_pitch / SQUARE), turned[i][down][across]);
    }
}

void gather_word() {
    // A row of the result may start anywhere in a word, so it can touch one word more.
    uint row_words = rows / SQUARE + 2u, column = gl_GlobalInvocationID.x / row_words;
    if (column >= columns) return;
    uint start = address_of(OUT, 0u),
         row_start = start % 4u * 2u + out_skipped + column * out_pitch;
    uint index = row_start / SQUARE + gl_GlobalInvocationID.x % row_words;
    uint stored = rows + (column == columns - 1u ? pad : 0u), word = 0u, mask = 0u;
    UNROLL for (uint i = 0u; i < SQUARE; ++i) {
        uint row = index * SQUARE + i - row_start;  // Wraps around before the row's start.
        uint source = skipped + row * pitch + column;
        if (row < rows)
            word |= (load_item(PACKED, 1u, source / 2u) >> source % 2u * 4u & 15u) << 4u * i;
        if (row < stored) mask |= 15u << 4u * i;
    }
    merge_word(OUT, start / 4u + index, word, mask);
}

void main() {
    if (WORDS)
        transpose_tile();
    else
        gather_word();
}
