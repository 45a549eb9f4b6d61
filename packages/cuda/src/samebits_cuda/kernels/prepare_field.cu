// prepare: one field other than the codes, Moved, to the layout of tiles.cuh. Padding is zero.
#include "fields.cuh"
#include "tiles.cuh"

struct Arguments {
    const u8* plane;
    u8* values;
    i64 rows, row_values, count;
};

extern "C" __global__ void __launch_bounds__(THREADS) prepare_field(const Arguments a) {
    const i64 index = thread_index();
    if (index >= a.count) return;
    if constexpr (!TILED_FIELDS) {
        store_bits<Moved::Value>(a.values, index, load_field<Moved>(a.plane, index));
    } else {
        const i64 tiles = ceil_div(a.rows, TILE_ROWS);
        const i64 position = quotient(index, tiles * TILE_ROWS);
        const i64 row = index - position * tiles * TILE_ROWS;
        const bool exists = row < a.rows && position < a.row_values;
        const u32 bits =
            exists ? load_field<Moved>(a.plane, row * a.row_values + position) : PLANE_FILL;
        store_bits<Moved::Value>(a.values, value_slot<Moved>(row, position, tiles), bits);
    }
}
