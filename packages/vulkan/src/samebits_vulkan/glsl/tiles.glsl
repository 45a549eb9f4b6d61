// The layout of a prepared weight. `samebits_vulkan.buffers` gives its sizes.
//
// A tile is TILE_ROWS rows, and a chunk CHUNK_ELEMS columns. Both buffers are ordered by tile, so
// that any run of tiles is one window. Rows come last, so that a thread per row loads coalesced.
//
//     codes:   [tile][chunk][quad][row][16 bytes]   4-bit codes fill one quad, 8-bit codes two
//     factors: [tile][field][value][row]            every other field, in its stored width
//
// Scales of whole rows, and of blocks that cross rows, keep their stored order.

const bool NIBBLES = CODE_BITS <= 4u;
const uint CHUNK_QUADS = NIBBLES ? 1u : 2u;

// The index of a row's 16 bytes, counted in such.
uint quad_index(uint row, uint chunk, uint quad, uint row_chunks) {
    return ((row / TILE_ROWS * row_chunks + chunk) * CHUNK_QUADS + quad) * TILE_ROWS + row % TILE_ROWS;
}

// Where code j of eight lies in their word. A table is looked up by pairs of neighbours; plain
// codes are split by a mask into low and high nibbles.
uint nibble_of(uint j) { return TABLE_SIZE > 0u ? j : j % 4u * 2u + j / 4u; }

// The index of a row's value, counted in its `bytes`. `field_at` is the field's byte in a tile.
uint value_index(uint row, uint value, uint bytes, uint field_at, uint tile_bytes) {
    return (row / TILE_ROWS * tile_bytes + field_at) / bytes + value * TILE_ROWS + row % TILE_ROWS;
}
