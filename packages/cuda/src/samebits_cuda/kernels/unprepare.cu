// unprepare: the layout of tiles.cuh back to one plane, of Stored elements (prepare.reversible).
//
// Fields share bytes, so each stored byte gathers all its bits and is written once.
#include "fields.cuh"
#include "tiles.cuh"

struct Arguments {
    Buffers prepared;  // Null for the fields of other planes.
    const int* positions;
    u8* plane;
    i64 count, n, k, row_codes;
};

// The bits of a field's value `index`, which counts as in the planes.
template <class F> DEVICE u32 prepared_bits(const Arguments& a, const u8* buffer, i64 index) {
    const i64 tiles = ceil_div(a.n, TILE_ROWS);
    if constexpr (F::elems == 1) {
        // The nibble that pads an odd count follows the last row, as its column K.
        const i64 row = smaller(quotient(index, a.row_codes), a.n - 1);
        const i64 column = index - row * a.row_codes;
        return prepared_code(buffer, row,
                             a.positions && column < a.k ? a.positions[column] : column, tiles);
    } else if constexpr (TILED_FIELDS) {
        const i64 row_values = ceil_div(a.k, F::elems), row = quotient(index, row_values);
        return load_bits<typename F::Value>(buffer,
                                            value_slot<F>(row, index - row * row_values, tiles));
    } else {
        return load_bits<typename F::Value>(buffer, index);
    }
}

// What field F puts in element `index` of the plane: the inverse of Piece::byte_of and bit_of.
template <class F> DEVICE u32 contribution(const Arguments& a, const u8* buffer, i64 index) {
    u32 bits = 0;
    if constexpr (F::present) {
        if (!buffer) return 0;
        if constexpr (!F::packed) bits = prepared_bits<F>(a, buffer, index);
        F::each_piece([&](auto piece) {
            using P = decltype(piece);
            const u32 offset = u32(index % F::record_bytes) - P::byte, slot = offset / P::width;
            if (slot >= P::count / P::lanes) return;
            for (int lane = 0; lane < P::lanes; ++lane) {
                const u32 i = (slot / P::run * P::lanes + lane) * P::run + slot % P::run;
                const i64 value = index / F::record_bytes * F::record_values + P::first + i;
                const u32 part = prepared_bits<F>(a, buffer, value) >> P::shift & P::mask;
                bits |= (part >> 8 * (offset % P::width) & 0xff) << P::bit_of(i);
            }
        });
    }
    return bits;
}

extern "C" __global__ void __launch_bounds__(THREADS) unprepare(const Arguments a) {
    const i64 index = thread_index();
    if (index >= a.count) return;
    const Buffers& p = a.prepared;
    const u32 bits = contribution<Code>(a, p.code, index) | contribution<Scale>(a, p.scale, index) |
                     contribution<SubScale>(a, p.sub_scale, index) |
                     contribution<Minimum>(a, p.minimum, index) |
                     contribution<SubMinimum>(a, p.sub_minimum, index) |
                     contribution<ZeroPoint>(a, p.zero_point, index);
    store_bits<Stored>(a.plane, index, bits);
}
