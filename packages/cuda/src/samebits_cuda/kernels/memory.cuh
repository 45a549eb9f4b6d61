// Loads and stores that are as wide as alignment allows, and never leave a buffer (memory.extent).
#pragma once

// BYTES consecutive bytes in registers, little-endian.
template <int BYTES> struct alignas(BYTES < 4 ? 4 : BYTES < 16 ? BYTES : 16) Chunk {
    u32 word[(BYTES + 3) / 4];

    // Item `i`, of BITS bits. With the loops around them unrolled, both are a shift and a mask.
    template <int BITS> DEVICE u32 get(int i) const {
        return word[i * BITS / 32] >> (i * BITS % 32) & (~0u >> (32 - BITS));
    }
    // Into bits that are still zero.
    template <int BITS> DEVICE void put(int i, u32 item) {
        word[i * BITS / 32] |= (item & (~0u >> (32 - BITS))) << (i * BITS % 32);
    }
};

template <int BYTES> DEVICE bool fits_one_access(const u8* at, int valid) {
    return BYTES >= 4 && valid >= BYTES && u64(at) % alignof(Chunk<BYTES>) == 0;
}

// The first `valid` bytes at `from`, then zeros. `valid` may be negative or above BYTES.
// WIDE is false where addresses are known to be only even, as in ggml's 34-byte blocks.
template <int BYTES, bool WIDE = true> DEVICE Chunk<BYTES> load_chunk(const u8* from, int valid) {
    if (WIDE && fits_one_access<BYTES>(from, valid)) return *(const Chunk<BYTES>*)from;
    Chunk<BYTES> chunk{};
    if (!WIDE && valid >= BYTES && u64(from) % 2 == 0) {
#pragma unroll
        for (int i = 0; i < BYTES / 2; ++i) chunk.template put<16>(i, ((const u16*)from)[i]);
        return chunk;
    }
#pragma unroll
    for (int i = 0; i < BYTES; ++i) chunk.template put<8>(i, i < valid ? from[i] : 0);
    return chunk;
}

template <int BYTES, bool WIDE = true>
DEVICE void store_chunk(u8* to, const Chunk<BYTES>& chunk, int valid) {
    if (WIDE && fits_one_access<BYTES>(to, valid)) {
        *(Chunk<BYTES>*)to = chunk;
    } else if (!WIDE && valid >= BYTES && u64(to) % 2 == 0) {
#pragma unroll
        for (int i = 0; i < BYTES / 2; ++i) ((u16*)to)[i] = chunk.template get<16>(i);
    } else {
#pragma unroll
        for (int i = 0; i < BYTES; ++i) {
            if (i < valid) to[i] = chunk.template get<8>(i);
        }
    }
}

// How many of the `most` items from `first` on lie within `count`.
DEVICE int valid_items(i64 first, i64 count, int most) {
    return int(larger(smaller(count - first, i64(most)), 0ll));
}

// The bits of element `index` of an array of T.
template <class T> DEVICE u32 load_bits(const u8* array, i64 index) {
    if constexpr (sizeof(T) == 1) return array[index];
    if constexpr (sizeof(T) == 2) return ((const u16*)array)[index];
    return ((const u32*)array)[index];
}

template <class T> DEVICE void store_bits(u8* array, i64 index, u32 bits) {
    if constexpr (sizeof(T) == 1) array[index] = bits;
    if constexpr (sizeof(T) == 2) ((u16*)array)[index] = bits;
    if constexpr (sizeof(T) == 4) ((u32*)array)[index] = bits;
}

DEVICE i64 thread_index() { return i64(blockIdx.x) * THREADS + threadIdx.x; }

// For non-negative numbers. A 64-bit division takes several times as long as a 32-bit one.
DEVICE i64 quotient(i64 a, i64 b) { return (a | b) >> 32 ? a / b : u32(a) / u32(b); }
