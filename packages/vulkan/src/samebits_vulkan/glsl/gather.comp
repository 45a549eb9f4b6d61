#version 450
// Copies between arrays of three dimensions with any strides, maybe reordering the last one.
//
// A thread takes PACK neighbours, which is a word's worth where the target's rows are dense.
#include "types.glsl"

CONSTANT(0) uint BYTES = 4u;
CONSTANT(1) uint PACK = 1u;
CONSTANT(2) bool REORDERS = false;

#define EACH_INPUT(DO) DO(0, SOURCE) DO(1, COLUMNS)
#define EACH_OUTPUT(DO) DO(2, OUT)
#define ARGUMENTS                                                                          \
    uint layers, rows, columns, layer_stride, row_stride, column_stride, out_layer_stride, \
        out_row_stride, out_column_stride
#include "memory.glsl"

layout(local_size_x = THREADS) in;

void main() {
    uint row_packs = CEIL_DIV(columns, PACK), line = gl_GlobalInvocationID.x / row_packs;
    uint layer = line / rows, row = line % rows, first = gl_GlobalInvocationID.x % row_packs * PACK;
    if (layer >= layers) return;
    uint valid = min(columns - first, PACK), word = 0u;
    UNROLL for (uint i = 0u; i < PACK; ++i) {
        uint column = first + min(i, valid - 1u);
        // A column of -1 stands for any one, and so reads the first.
        if (REORDERS) column = uint(max(int(load_item(COLUMNS, 4u, column)), 0));
        uint index = layer * layer_stride + row * row_stride + column * column_stride;
        word |= load_item(SOURCE, BYTES, index) << 8u * BYTES * i;
    }
    uint index = layer * out_layer_stride + row * out_row_stride + first * out_column_stride;
    store_chunk(OUT, index * BYTES, 4u, uvec4(word), valid * BYTES);
}
