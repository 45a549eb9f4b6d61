// prepare: a weight's codes to the layout of tiles.cuh. A thread takes one octet.
//
// Columns past K take whatever follows the row, which keeps a padding nibble for unprepare. They
// never reach a product, since x is masked there.
#include "fields.cuh"
#include "tiles.cuh"

struct Arguments {
    const u8* plane;
    const int* columns;
    u8* codes;
    i64 n, k, row_codes, code_count;
};

extern "C" __global__ void __launch_bounds__(THREADS) prepare_codes(const Arguments a) {
    const i64 tiles = ceil_div(a.n, TILE_ROWS);
    const i64 row_octets = ceil_div(a.k, K_TILE_ELEMS) * (K_TILE_ELEMS / OCTET);
    const i64 row = quotient(thread_index(), row_octets);
    const i64 first = (thread_index() - row * row_octets) * OCTET;
    if (row >= tiles * TILE_ROWS) return;
    Chunk<NIBBLES ? OCTET / 2 : OCTET> octet{};
#pragma unroll
    for (int j = 0; j < OCTET; ++j) {
        const i64 column = a.columns && first + j < a.k ? a.columns[first + j] : first + j;
        const i64 index = row * a.row_codes + column;
        const u32 code = index < a.code_count ? load_field<Code>(a.plane, index) : PLANE_FILL;
        octet.template put<NIBBLES ? 4 : 8>(NIBBLES ? nibble_of(j) : j, code);
    }
#pragma unroll
    for (int word = 0; word < sizeof(octet) / 4; ++word) {
        const i64 slot = code_slot(row, first + 4 * word, tiles);
        ((u32*)a.codes)[slot / (NIBBLES ? 8 : 4)] = octet.word[word];
    }
}
