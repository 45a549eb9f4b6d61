// dequantize.value. An item is a span of SPAN_ELEMS elements of one line.
#include "scales.h"

typedef struct {
    Tensor w;
    Floats out;
} Dequantize;

INLINE f32v levels_of(const u8* codes) {
    if (!TABLE_SIZE) {
        const u8n bytes = READ(u8n, codes);
        return CODE.dtype == INT8 ? CONVERT((VECTOR(i8, LANES))bytes, f32v) : CONVERT(bytes, f32v);
    }
    f32v levels;
    EACH(lane, LANES) levels[lane] = TABLE[codes[lane]];
    return levels;
}

INLINE f32v decode(f32v level, f32v zero, f32v scale, f32v minimum) {
    if (OFFSET || ZERO_POINT.bits) level -= zero;
    const f32v value =
        HAS_DIVISOR ? level * (scale * DIVISOR_BEFORE) * DIVISOR_AFTER : level * scale;
    return MINIMUM.bits ? value - minimum : value;
}

KERNEL(dequantize, Dequantize) {
    const Tensor w = a->w;
    const Floats out = a->out;
    const i64 spans = ceil_div(w.line_elems, SPAN_ELEMS);
    u8 codes[SPAN_ELEMS] = {};
    for (i64 item = first; item < end; ++item) {
        const i64 line = item / spans, start = item % spans * SPAN_ELEMS;
        const i64 count = MIN(w.line_elems - start, SPAN_ELEMS);
        const i64 scale_row = BLOCK_ROWS == 1 ? line
                                              : line / w.matrix_rows * w.matrix_scale_rows +
                                                    line % w.matrix_rows / BLOCK_ROWS;
        const i64 scales = scale_row * w.line_sub_blocks;
        unpack(CODE, &w, line * w.line_codes + start, count, codes);

        // A vector lies within one sub-block, unless g_idx gives each column its own.
        i64 next = start / w.sub_block_elems;
        f32v zero, scale, minimum;
        for (i64 i = 0; i < count; i += LANES) {
            if (GROUP.bits) {
                ROLLED for (int lane = 0; lane < LANES; ++lane) {
                    const i32 group =
                        ((const i32*)w.planes[GROUP.plane])[start + MIN(i + lane, count - 1)];
                    const i64 index = scales + MIN(MAX(group, 0), w.line_sub_blocks - 1);
                    zero[lane] = zero_at(&w, index), scale[lane] = scale_at(&w, index);
                    minimum[lane] = minimum_at(&w, index);
                }
            } else if (start + i >= next * w.sub_block_elems) {
                const i64 index = scales + next++;
                zero = zero_at(&w, index), scale = scale_at(&w, index),
                minimum = minimum_at(&w, index);
            }
            const f32v value = decode(levels_of(codes + i), zero, scale, minimum);
            store(out, line * w.line_elems + start + i, count - i, value);
        }
    }
}
