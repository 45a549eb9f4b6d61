#version 450
// prepare and unprepare, of the codes (tiles.glsl). A thread takes eight.
//
// Of the columns past K, only the nibble that pads a byte is kept, for unprepare. It never reaches
// a product, since x is masked there.
#include "types.glsl"

CONSTANT(0) bool UNPREPARES = false;
// Whether columns are reordered, or rows start in the middle of a byte.
CONSTANT(1) bool CODE_BY_CODE = false;
CONSTANT(2) bool REORDERS = false;

#define RUN REPACK_RUN_ELEMS
#define EACH_INPUT(DO) DO(0, SOURCE) DO(1, COLUMNS)
#define EACH_OUTPUT(DO) DO(2, OUT)
// `code_count` includes the padding.
#define ARGUMENTS uint n, k, code_pitch, code_count
#include "memory.glsl"
#include "fields.glsl"
#include "codes.glsl"
#include "tiles.glsl"

layout(local_size_x = THREADS) in;

const uint RUN_BYTES = 4u * CHUNK_QUADS, CHUNK_RUNS = CHUNK_ELEMS / RUN;

uint stored_index(uint row, uint column) {
    if (REORDERS && column < k) column = load_item(COLUMNS, 4u, column);
    return row * code_pitch + column;
}

void main() {
    uint row_chunks = CEIL_DIV(k, CHUNK_ELEMS), own = gl_GlobalInvocationID.x;
    uint run = own % CHUNK_RUNS, chunks = own / (CHUNK_RUNS * TILE_ROWS);
    uint tile = chunks / row_chunks, chunk = chunks % row_chunks;
    if (tile >= CEIL_DIV(n, TILE_ROWS)) return;
    uint row = tile * TILE_ROWS + own / CHUNK_RUNS % TILE_ROWS,
         first = chunk * CHUNK_ELEMS + run * RUN;
    uint row_codes = row + 1u < n ? code_pitch : row < n ? code_count - row * code_pitch : 0u;
    uint valid = valid_items(first, row_codes, RUN), in_chunk = run * RUN_BYTES;
    uint offset =
        (quad_index(row, chunk, row_chunks) + in_chunk / 16u * TILE_ROWS) * 16u + in_chunk % 16u;
    const uint BITS = NIBBLES ? 4u : 8u;

    uint codes[RUN];
    if (UNPREPARES) {
        uvec4 tiled = read_aligned(SOURCE, address_of(SOURCE, offset), RUN_BYTES);
        UNROLL for (uint j = 0u; j < RUN; ++j) {
            codes[j] = get_item(tiled, BITS, NIBBLES ? nibble_of(j) : j);
            if (CODE_BY_CODE && j < valid)
                store_field(OUT, CODE_FIELD, stored_index(row, first + j), codes[j]);
        }
        if (!CODE_BY_CODE) store_codes(OUT, CODE_FIELD, stored_index(row, first), valid, codes);
    } else {
        uvec4 tiled = uvec4(0u);
        if (!CODE_BY_CODE) load_codes(SOURCE, CODE_FIELD, stored_index(row, first), valid, codes);
        UNROLL for (uint j = 0u; j < RUN; ++j) {
            if (CODE_BY_CODE) {
                codes[j] = PLANE_FILL;
                if (j < valid)
                    codes[j] = load_field(SOURCE, CODE_FIELD, stored_index(row, first + j));
            }
            put_item(tiled, BITS, NIBBLES ? nibble_of(j) : j, codes[j]);
        }
        write_aligned(OUT, address_of(OUT, offset), RUN_BYTES, tiled);
    }
}
