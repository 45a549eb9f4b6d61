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

// ALIGNED says that the host has seen every plane start at a multiple of 16 bytes, and every chunk
// be whole or absent. The code for the rest is then left out.
//
// STEP is the alignment that a chunk's place in its plane has, such as 2 in ggml's 34-byte blocks.
template <int BYTES, int STEP>
constexpr int ACCESS_BYTES =
    BYTES >= 4 && STEP >= smaller(BYTES, 16) ? BYTES : smaller(smaller(BYTES, STEP), 2);

template <int BYTES, int STEP, bool KNOWN> DEVICE bool is_whole(const u8* at, int valid) {
    return KNOWN ? valid > 0
                 : valid >= BYTES && u64(at) % smaller(ACCESS_BYTES<BYTES, STEP>, 16) == 0;
}

// The first `valid` bytes at `from`, then zeros. `valid` may be negative or above BYTES.
template <int BYTES, int STEP = 16, bool KNOWN = ALIGNED>
DEVICE Chunk<BYTES> load_chunk(const u8* from, int valid) {
    constexpr int ACCESS = ACCESS_BYTES<BYTES, STEP>;
    Chunk<BYTES> chunk{};
    if (ACCESS > 1 && is_whole<BYTES, STEP, KNOWN>(from, valid)) {
        if (ACCESS > 2) return *(const Chunk<BYTES>*)from;
#pragma unroll
        for (int i = 0; i < BYTES / 2; ++i) chunk.template put<16>(i, ((const u16*)from)[i]);
    } else if (ACCESS == 1 || !KNOWN) {
#pragma unroll
        for (int i = 0; i < BYTES; ++i) chunk.template put<8>(i, i < valid ? from[i] : 0);
    }
    return chunk;
}

template <int BYTES, int STEP = 16, bool KNOWN = ALIGNED>
DEVICE void store_chunk(u8* to, const Chunk<BYTES>& chunk, int valid) {
    constexpr int ACCESS = ACCESS_BYTES<BYTES, STEP>;
    if (ACCESS > 1 && is_whole<BYTES, STEP, KNOWN>(to, valid)) {
        if (ACCESS > 2) *(Chunk<BYTES>*)to = chunk;
#pragma unroll
        for (int i = 0; i < BYTES / 2 && ACCESS == 2; ++i)
            ((u16*)to)[i] = chunk.template get<16>(i);
    } else if (ACCESS == 1 || !KNOWN) {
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

// The warp's number in its block. The shuffle tells the compiler that all its lanes agree, so that
// they share branches and addresses.
DEVICE u32 uniform_warp() { return __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0); }

// For non-negative numbers. A 64-bit division takes several times as long as a 32-bit one.
DEVICE i64 quotient(i64 a, i64 b) { return (a | b) >> 32 ? a / b : u32(a) / u32(b); }

// By the whole thread block: its BYTES bytes of a plane that has `total`, from shared memory.
template <int BYTES> DEVICE void store_staged(u8* plane, const Chunk<16>* staged, i64 total) {
    const i64 start = i64(blockIdx.x) * BYTES;
    const int count = valid_items(start, total, BYTES);
    __syncthreads();
    for (int at = 16 * threadIdx.x; at < count; at += 16 * THREADS)
        store_chunk<16, 16, false>(plane + start + at, staged[at / 16], count - at);
}
