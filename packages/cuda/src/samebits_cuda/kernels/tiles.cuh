// The layout of a prepared weight. `samebits_cuda.sizes` gives its sizes.
//
// A tile is 16 rows, and a K tile 64 columns. Every buffer is ordered by K tile, then by tile, so
// that the tiles of a thread block are adjacent, at offsets known at compile time.
//
// Codes are in the order of an MMA's left operand, so a lane's 16-byte load needs no shuffling.
// Lane 4g + t has rows g and g + 8 of the tile. For each of a K tile's two dots, it has 8
// consecutive columns of either row: an octet. Which columns is free, as long as x is read the same
// way:
//
//     blocks of 32:   dot d, lane t: columns 32d + 8t ...   (a dot must stay within one block)
//     otherwise:      dot d, lane t: columns 16t + 8d ...   (x is then one 16-byte load)
//
//     4-bit codes: [K tile][tile][lane][dot][row half][octet in one word]
//     8-bit codes: [K tile][tile][dot][lane][half of the octet][row half][4 codes]
//     other fields: [K tile, or wider value][tile][g][value in the K tile][row half]
//
// Scales of whole rows, and of blocks that cross rows, keep their stored order.
#pragma once

constexpr int HALF_TILE = TILE_ROWS / 2;
constexpr bool NIBBLES = Code::bits <= 4;
constexpr int TILE_K_TILE_BYTES = TILE_ROWS * K_TILE_ELEMS / (NIBBLES ? 2 : 1);
constexpr bool SMALL_BLOCKS = X_BLOCK_ELEMS == K_TILE_ELEMS / 2;
static_assert(TILE_ROWS == 16 && TILE_TOKENS == 8 && OCTET == 8 && K_TILE_ELEMS == 64,
              "the shape of two MMAs");

DEVICE constexpr int octet_column(int dot, int t) {
    return SMALL_BLOCKS ? 32 * dot + OCTET * t : 16 * t + OCTET * dot;
}

// The inverse: the dot and the t of a K tile's column.
DEVICE constexpr int dot_of(int column) { return SMALL_BLOCKS ? column / 32 : column / OCTET % 2; }
DEVICE constexpr int quarter_of(int column) {
    return SMALL_BLOCKS ? column / OCTET % 4 : column / 16;
}

// Where code j of an octet lies in its word. A table is looked up by four adjacent nibbles; plain
// codes are split by a mask into low and high nibbles.
DEVICE constexpr int nibble_of(int j) { return TABLE_SIZE ? j : j % 4 * 2 + j / 4; }

// The place of a code in its buffer, counted in codes.
DEVICE i64 code_slot(i64 row, i64 column, i64 tiles) {
    const int in_k_tile = column % K_TILE_ELEMS, j = in_k_tile % OCTET,
              half = row % TILE_ROWS / HALF_TILE;
    const int dot = dot_of(in_k_tile), lane = row % HALF_TILE * 4 + quarter_of(in_k_tile);
    const int slot = NIBBLES ? ((lane * 2 + dot) * 2 + half) * OCTET + nibble_of(j)
                             : (((dot * WARP + lane) * 2 + j / 4) * 2 + half) * 4 + j % 4;
    return (column / K_TILE_ELEMS * tiles + row / TILE_ROWS) * (TILE_ROWS * K_TILE_ELEMS) + slot;
}

DEVICE u32 prepared_code(const u8* codes, i64 row, i64 column, i64 tiles) {
    const i64 slot = code_slot(row, column, tiles);
    return NIBBLES ? codes[slot / 2] >> slot % 2 * 4 & 15 : codes[slot];
}

// How many of a row's values of field F lie in one K tile, or 1 if a value covers several.
template <class F>
constexpr int K_TILE_VALUES = F::elems > 1 ? larger(K_TILE_ELEMS / larger(F::elems, 1), 1) : 1;

// The place of value `position` of a row.
template <class F> DEVICE i64 value_slot(i64 row, i64 position, i64 tiles) {
    constexpr int VALUES = K_TILE_VALUES<F>;
    const i64 pair = (position / VALUES * tiles + row / TILE_ROWS) * HALF_TILE + row % HALF_TILE;
    return (pair * VALUES + position % VALUES) * 2 + row % TILE_ROWS / HALF_TILE;
}
