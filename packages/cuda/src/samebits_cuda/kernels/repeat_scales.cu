// blockscale_to_groupscale: each scale, rounded to Out, `block` times over.
#include "floats.cuh"
#include "memory.cuh"

struct Arguments {
    const u8* scales;
    u8* out;
    i64 block, count;
};

constexpr int ITEMS = PIECE_BYTES / sizeof(Out);

extern "C" __global__ void __launch_bounds__(THREADS) repeat_scales(const Arguments a) {
    const auto rounded = [&](i64 i) {
        return downcast<Out>(flush(upcast<X>(load_bits<X>(a.scales, i))));
    };
#pragma unroll
    for (int c = 0; c < CHUNKS; ++c) {
        const i64 first = ((i64(blockIdx.x) * CHUNKS + c) * THREADS + threadIdx.x) * ITEMS;
        const int valid = valid_items(first, a.count, ITEMS);
        if (!valid) return;
        i64 source = quotient(first, a.block), left = (source + 1) * a.block - first;
        u32 bits = rounded(source);
        Chunk<PIECE_BYTES> chunk{};
        if (left >= ITEMS) {
            for (u32& word : chunk.word) word = bits << 16 | bits;
        } else {
#pragma unroll
            for (int i = 0; i < ITEMS; ++i, --left) {
                if (left == 0 && i < valid) bits = rounded(++source), left = a.block;
                chunk.template put<16>(i, bits);
            }
        }
        store_chunk(a.out + first * sizeof(Out), chunk, valid * sizeof(Out));
    }
}
