// Loads and stores any field of any format, from the pieces that the spec lists.
//
// An `index` counts a field's values from the start of the tensor, padding included.
#pragma once
#include "memory.cuh"
#include "ptx.cuh"

static_assert(PLANE_FILL == 0, "load_chunk fills with zeros");

template <class F> DEVICE u64 record_offset(u64 index) {
    return index / F::record_values * F::record_bytes;
}

// The alignment that records leave to a run's bytes in piece P.
template <class F, class P>
constexpr int STEP_OF =
    F::record_bytes == 1 ? 16 : (F::record_bytes | P::byte) & -(F::record_bytes | P::byte);

// The bits of one value.
template <class F> DEVICE u32 load_field(const u8* plane, u64 index) {
    if constexpr (!F::packed) return load_bits<typename F::Value>(plane, index);
    const u8* record = plane + record_offset<F>(index);
    u32 bits = 0;
    F::each_piece([&](auto piece) {
        using P = decltype(piece);
        const u32 i = u32(index % F::record_values) - P::first;
        if (i >= P::count) return;
        u32 stored = 0;  // Unless ALIGNED, a plane of records is aligned to bytes only.
        if (ALIGNED && P::width == 2 && (F::record_bytes | P::byte) % 2 == 0)
            stored = *(const u16*)(record + P::byte_of(i));
        else
            for (int b = 0; b < P::width; ++b) stored |= u32(record[P::byte_of(i) + b]) << 8 * b;
        bits |= (stored >> P::bit_of(i) & P::mask) << P::shift;
    });
    return bits;
}

// For a value that fills whole bytes.
template <class F> DEVICE void store_field(u8* plane, u64 index, u32 bits) {
    if constexpr (!F::packed) store_bits<typename F::Value>(plane, index, bits);
    F::each_piece([&](auto piece) {
        using P = decltype(piece);
        static_assert(P::bits == F::bits && P::bits % 8 == 0);
        u8* to = plane + record_offset<F>(index) + P::byte_of(index % F::record_values);
        for (int b = 0; b < P::width; ++b) to[b] = bits >> 8 * b;
    });
}

// Codes that share their bytes with their neighbours, such as two nibbles to a byte.
template <class P> constexpr bool neighbours_share = P::run == 1 && P::lanes > 1;

// Codes 4 word to 4 word + 3 of those that share the bytes of `stored`, one to a byte.
template <class P, int BYTES> DEVICE u32 spread_four(const Chunk<BYTES>& stored, int word) {
    if constexpr (P::bits == 4) {
        const u32 pairs = stored.word[word / 2];
        const u32 even = pairs >> P::bit_of(0) & 0x0f0f0f0f,
                  odd = pairs >> P::bit_of(1) & 0x0f0f0f0f;
        return pick_bytes(even, odd, word % 2 ? 0x7362 : 0x5140);
    } else if constexpr (P::bits == 1 && P::bit_of(1) == 1) {
        // The four copies of the nibble are 7 bits apart, so each brings the next bit to a byte's
        // end.
        return stored.template get<4>(word) * 0x00204081 & 0x01010101;
    } else {
        u32 four = 0;
#pragma unroll
        for (int i = 4 * word; i < 4 * word + 4; ++i)
            four |= (stored.template get<8>(i / P::lanes) >> P::bit_of(i) & P::mask) << i % 4 * 8;
        return four;
    }
}

// The RUN codes from `index`, a multiple of RUN within its line, of which `valid` exist: a byte
// each.
template <int RUN> DEVICE Chunk<RUN> load_codes(const u8* plane, u64 index, int valid) {
    if constexpr (!Code::packed) return load_chunk<RUN>(plane + index, valid);
    Chunk<RUN> codes{};
    Code::each_piece([&](auto piece) {
        using P = decltype(piece);
        static_assert(P::count == Code::record_values && (P::run == 1 || P::run % RUN == 0));
        constexpr int BYTE_ITEMS = neighbours_share<P> ? P::lanes : 1, BYTES = RUN / BYTE_ITEMS;
        const u32 position = index % Code::record_values;
        const u8* from = plane + record_offset<Code>(index) + P::byte_of(position);
        const auto stored = load_chunk<BYTES, STEP_OF<Code, P>>(from, ceil_div(valid, BYTE_ITEMS));
#pragma unroll
        for (int i = 0; i < RUN / 4; ++i) {
            if constexpr (BYTE_ITEMS == 1)
                codes.word[i] |= (stored.word[i] >> P::bit_of(position) & P::mask * 0x01010101)
                                 << P::shift;
            else
                codes.word[i] |= spread_four<P>(stored, i) << P::shift;
        }
    });
    return codes;
}

// The codes in the low bytes of `codes`, a byte each.
template <int RUN> DEVICE Chunk<RUN> as_bytes(const int (&codes)[RUN]) {
    Chunk<RUN> bytes;
#pragma unroll
    for (int i = 0; i < RUN; i += 4)
        bytes.word[i / 4] =
            low_bytes({u32(codes[i]), u32(codes[i + 1]), u32(codes[i + 2]), u32(codes[i + 3])});
    return bytes;
}

// The bytes that piece P makes of RUN codes from its first on. Four go at a time where they can.
template <class P, int RUN> DEVICE Chunk<RUN / P::lanes> pack_piece(const Chunk<RUN>& codes) {
    static_assert(RUN % (P::run * P::lanes) == 0 && P::width == 1);
    Chunk<RUN / P::lanes> packed{};
#pragma unroll
    for (int i = 0; i < RUN; i += 4) {
        const u32 four = codes.word[i / 4] >> P::shift & P::mask * 0x01010101;
        const int byte = P::byte_of(i) - P::byte;
        if constexpr (P::run % 4 == 0 || P::lanes == 1) {
            packed.word[byte / 4] |= four << P::bit_of(i);
        } else if constexpr (P::run == 1 && P::bits == 1 && P::bit_of(1) == 1) {
            // The inverse of the product in `spread_four`.
            packed.word[i / 32] |= (four * 0x10204080 >> 28) << i % 32;
        } else {
#pragma unroll
            for (int j = i; j < i + 4; ++j) {
                const int bit = 8 * (P::byte_of(j) - P::byte) + P::bit_of(j);
                packed.word[bit / 32] |= (four >> j % 4 * 8 & 0xff) << bit % 32;
            }
        }
    }
    return packed;
}

// The inverse of `load_codes`, where the run's bytes hold no other run's codes. A code of fewer
// than 8 bits must have no others set.
template <int RUN>
DEVICE void store_codes(u8* plane, u64 index, const int (&codes)[RUN], int valid) {
    if constexpr (!Code::packed) store_chunk(plane + index, as_bytes(codes), valid);
    Code::each_piece([&](auto piece) {
        using P = decltype(piece);
        static_assert(RUN > 0 && P::run == 1 && P::bits * P::lanes == 8 && P::bits == Code::bits);
        constexpr int BYTES = RUN / P::lanes;
        int bytes[BYTES] = {};
#pragma unroll
        for (int i = 0; i < RUN; ++i) bytes[i / P::lanes] += codes[i] << P::bit_of(i);
        u8* to = plane + record_offset<Code>(index) + P::byte_of(index % Code::record_values);
        store_chunk<BYTES, STEP_OF<Code, P>>(to, as_bytes(bytes), ceil_div(valid, P::lanes));
    });
}
