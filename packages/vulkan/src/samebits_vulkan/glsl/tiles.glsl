// The layout of a prepared weight. `samebits_vulkan.buffers` gives its sizes.
//
// A tile is TILE_ROWS rows, and a chunk CHUNK_ELEMS columns. Codes and factors go by tile, so
// that any run of tiles is one window. Rows come last, so that a thread per row loads coalesced.
//
//     codes:   [tile][chunk][quad][row][16 bytes]   4-bit codes fill one quad, 8-bit codes two
//     factors: [tile][field][value][row]            every other field, in its stored width
//     outer:   the offset of nested scales, and then the scale of each outer block
//
// Scales of whole rows, and of blocks that cross rows, keep their stored order. `outer` is a copy
// of two planes, since a matmul has only one binding left for both.

const bool NIBBLES = CODE_BITS <= 4u;
const uint CHUNK_QUADS = NIBBLES ? 1u : 2u;

// The index of a row's first 16 bytes in a chunk, counted in such. The next are TILE_ROWS further.
uint quad_index(uint row, uint chunk, uint row_chunks) {
    const uint STEP = CHUNK_QUADS * TILE_ROWS;
    return (row / TILE_ROWS * row_chunks * STEP + row % TILE_ROWS) + chunk * STEP;
}

// Where code j of eight lies in their word. A table is looked up by pairs of neighbours; plain
// codes are split by a mask into low and high nibbles.
uint nibble_of(uint j) { return TABLE_SIZE > 0u ? j : j % 4u * 2u + j / 4u; }

// The word that holds a row's value of `bytes` bytes. It counts from the field's start in tile 0.
uint value_word(uint row, uint value, uint bytes, uint tile_bytes) {
    uint first = row / TILE_ROWS * (tile_bytes / 4u) + row % TILE_ROWS * bytes / 4u;
    return first + value * (TILE_ROWS * bytes / 4u);
}

// And its first byte in that word.
uint value_byte(uint row, uint bytes) { return row * bytes % 4u; }
