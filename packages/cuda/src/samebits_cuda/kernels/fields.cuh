// Loads and stores any field of any format, from the pieces that the spec lists.
//
// An `index` counts a field's values from the start of the tensor, padding included.
#pragma once
#include "memory.cuh"

static_assert(PLANE_FILL == 0, "load_chunk fills with zeros");

template <class F> DEVICE u64 record_offset(u64 index) {
    return index / F::record_values * F::record_bytes;
}

// Whether records keep the plane's alignment for an access of BYTES bytes into piece P.
template <class F, class P, int BYTES>
constexpr bool keeps_alignment = F::record_bytes == 1 || (F::record_bytes | P::byte) % BYTES == 0;

// The bits of one value.
template <class F> DEVICE u32 load_field(const u8* plane, u64 index) {
    if constexpr (!F::packed) return load_bits<typename F::Value>(plane, index);
    const u8* record = plane + record_offset<F>(index);
    u32 bits = 0;
    F::each_piece([&](auto piece) {
        using P = decltype(piece);
        const u32 i = u32(index % F::record_values) - P::first;
        if (i >= P::count) return;
        u32 stored = 0;  // Byte by byte, since a plane of records is aligned to bytes only.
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

// The RUN codes from `index`, a multiple of RUN within its line, of which `valid` exist.
template <int RUN>
DEVICE void load_codes(int (&codes)[RUN], const u8* plane, u64 index, int valid) {
#pragma unroll
    for (int i = 0; i < RUN; ++i) codes[i] = 0;
    if constexpr (!Code::packed) {
        const auto chunk = load_chunk<RUN>(plane + index, valid);
#pragma unroll
        for (int i = 0; i < RUN; ++i) codes[i] = chunk.template get<8>(i);
    }
    Code::each_piece([&](auto piece) {
        using P = decltype(piece);
        static_assert(P::count == Code::record_values && (P::run == 1 || P::run % RUN == 0));
        constexpr int SHARING = neighbours_share<P> ? P::lanes : 1, BYTES = RUN / SHARING;
        const u32 position = index % Code::record_values;
        const u8* from = plane + record_offset<Code>(index) + P::byte_of(position);
        auto chunk =
            load_chunk<BYTES, keeps_alignment<Code, P, BYTES>>(from, ceil_div(valid, SHARING));
        if constexpr (SHARING == 1) {
            // One shift serves the four codes of a word.
            for (u32& word : chunk.word) word >>= P::bit_of(position);
        }
#pragma unroll
        for (int i = 0; i < RUN; ++i) {
            const int bit = 8 * (i / SHARING) + (SHARING == 1 ? 0 : P::bit_of(i));
            codes[i] |= (chunk.word[bit / 32] >> bit % 32 & P::mask) << P::shift;
        }
    });
#pragma unroll
    for (int i = 0; i < RUN; ++i) codes[i] = same<Code::Value, i8> ? i8(codes[i]) : codes[i];
}

// The inverse, where the run's bytes hold no other run's codes.
template <int RUN>
DEVICE void store_codes(u8* plane, u64 index, const int (&codes)[RUN], int valid) {
    if constexpr (!Code::packed) {
        Chunk<RUN> chunk{};
#pragma unroll
        for (int i = 0; i < RUN; ++i) chunk.template put<8>(i, codes[i]);
        store_chunk(plane + index, chunk, valid);
    }
    Code::each_piece([&](auto piece) {
        using P = decltype(piece);
        static_assert(RUN > 0 && P::run == 1 && P::bits * P::lanes == 8);
        constexpr int BYTES = RUN / P::lanes;
        Chunk<BYTES> chunk{};
#pragma unroll
        for (int i = 0; i < RUN; ++i) {
            const int bit = 8 * (i / P::lanes) + P::bit_of(i);
            chunk.word[bit / 32] |= (codes[i] >> P::shift & P::mask) << bit % 32;
        }
        u8* to = plane + record_offset<Code>(index) + P::byte_of(index % Code::record_values);
        store_chunk<BYTES, keeps_alignment<Code, P, BYTES>>(to, chunk, ceil_div(valid, P::lanes));
    });
}
