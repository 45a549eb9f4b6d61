#version 450
// prepare and unprepare, of one field other than the codes (tiles.glsl). A thread takes one value.
//
// The host describes that field as the scale, whichever it is.
#include "types.glsl"

CONSTANT(0) bool UNPREPARES = false;

#define EACH_INPUT(DO) DO(0, SOURCE)
#define EACH_OUTPUT(DO) DO(1, OUT)
#define ARGUMENTS uint n, row_values, field_at, tile_bytes
#include "memory.glsl"
#include "fields.glsl"
#include "tiles.glsl"

layout(local_size_x = THREADS) in;

const uint BYTES = ITEM_BYTES(SCALE_DTYPE);

void main() {
    uint values = gl_GlobalInvocationID.x / TILE_ROWS, tile = values / row_values;
    if (tile >= CEIL_DIV(n, TILE_ROWS)) return;
    uint row = tile * TILE_ROWS + gl_GlobalInvocationID.x % TILE_ROWS, value = values % row_values;
    uint stored = row * row_values + value;
    uint tiled =
        (field_at + 4u * value_word(row, value, BYTES, tile_bytes) + value_byte(row, BYTES)) /
        BYTES;
    if (!UNPREPARES) {
        store_item(OUT, BYTES, tiled,
                   row < n ? load_field(SOURCE, SCALE_FIELD, stored) : PLANE_FILL);
    } else if (row < n) {
        store_field(OUT, SCALE_FIELD, stored, load_item(SOURCE, BYTES, tiled));
    }
}
