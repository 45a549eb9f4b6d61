// The casts (spec/operations/). Each takes up to two arrays, and an item is an element of its
// result, or of its first operand where that gives several.
#include "floats.h"

typedef struct {
    Floats left, right, out;
    i64 sizes[2];
} Cast;

#define EACH_ITEM for (i64 i = first; i < end; ++i)

INLINE u8 nibble(const u8* packed, u64 index) { return packed[index / 2] >> index % 2 * 4 & 15; }

KERNEL(extend_to_u8, Cast) {
    const u8* packed = a->left.data;
    u8* out = a->out.data;
    EACH_ITEM out[i] = nibble(packed, i);
}

// The sizes are the count and the bits.
KERNEL(extend_to_u16, Cast) {
    const u8* src = a->left.data;
    u16* out = (u16*)a->out.data;
    const i64 bits = a->sizes[1];
    EACH_ITEM out[i] = bits == 4 ? nibble(src, i) : src[i];
}

// The size is the count of the codes.
KERNEL(compact_to_u4, Cast) {
    const u8* codes = a->left.data;
    u8* out = a->out.data;
    const i64 pairs = MIN(end, a->sizes[0] / 2);
    for (i64 i = first; i < pairs; ++i) out[i] = (codes[2 * i] & 15) | codes[2 * i + 1] << 4;
    if (pairs < end) out[pairs] = codes[2 * pairs] & 15;
}

KERNEL(transpose_u4, Cast) {
    const u8* packed = a->left.data;
    u8* out = a->out.data;
    const i64 rows = a->sizes[0], columns = a->sizes[1];
    i64 row = 2 * first % rows, column = 2 * first / rows;
    EACH_ITEM {
        u8 byte = 0;
        EACH(half, 2) {
            if (column < columns) byte |= nibble(packed, row * columns + column) << 4 * half;
            if (++row == rows) row = 0, ++column;
        }
        out[i] = byte;
    }
}

KERNEL(fuse_scales_and_zeros, Cast) {
    const Floats zeros = a->right;
    EACH_ITEM {
        const float scale = load_one(a->left, i);
        const float zero = !zeros.data              ? 0.0f
                           : zeros.dtype == FLOAT16 ? load_one(zeros, i)
                                                    : zeros.data[i];
        store_one(a->out, 2 * i, scale);
        store_one(a->out, 2 * i + 1, -zero * scale);
    }
}

INLINE void interleave(Cast a, i64 first, i64 end, int bytes) {
    EACH_ITEM {
        __builtin_memcpy(a.out.data + 2 * i * bytes, a.left.data + i * bytes, bytes);
        __builtin_memcpy(a.out.data + (2 * i + 1) * bytes, a.right.data + i * bytes, bytes);
    }
}

// The size is that of an element.
KERNEL(interleave_output_dims, Cast) {
    EACH(power, 3)
        if (a->sizes[0] == 1 << power) interleave(*a, first, end, 1 << power);
}

// The sizes are the difference of the biases and the largest exponent.
KERNEL(adjust_ue8m0_scale_for_half, Cast) {
    const u8* scales = a->left.data;
    u8* out = a->out.data;
    const i32 difference = a->sizes[0], largest = a->sizes[1];
    EACH_ITEM out[i] = MIN(MAX(scales[i] - difference, 0), largest);
}

// The size is that of a block.
KERNEL(blockscale_to_groupscale, Cast) {
    u16* out = (u16*)a->out.data;
    const i64 repeats = a->sizes[0];
    EACH_ITEM {
        const u16 bits = downcast(load_one(a->left, i), a->out.dtype)[0];
        for (i64 j = 0; j < repeats; ++j) out[i * repeats + j] = bits;
    }
}
