// quantize, for the families in which a code follows from its element and its block's extremes.
// An item is a block, which may be a whole row or tensor, or have several rows.
#include "fields.h"
#include "source.h"

// A block that is no longer than this is read once.
#define BUFFER_ELEMS 4096

typedef struct {
    Tensor w;
    Source x;
} Quantize;

typedef struct {
    float scale, zero_point;
    float prescale, factor;  // Of an element, in turn, where the family multiplies.
    bool is_zero, is_finite;
} Block;

INLINE Block block_of(float amax, float low, float high) {
    Block block = {.scale = amax, .prescale = 1.0f, .is_zero = amax < BLOCK_FLOOR};
    const bool by_reciprocal = FAMILY == CODEBOOK || FAMILY == NEAREST ||
                               (FAMILY == SYMMETRIC && MULTIPLIER == INVERSE_AMAX_TIMES_LIMIT);
    if (by_reciprocal) {  // arithmetic.reciprocal
        if (amax > RECIPROCAL_CEILING) block.prescale = RECIPROCAL_PRESCALE;
        block.factor = 1.0f / (amax * block.prescale) * LIMIT;
    }
    if (FAMILY == SYMMETRIC) {
        if (!STORES_AMAX) block.scale = amax / LIMIT;
        if (MULTIPLIER == LIMIT_OVER_AMAX) block.factor = LIMIT / amax;
        if (MULTIPLIER == INVERSE_STEP) block.factor = 1.0f / (amax / LIMIT);
    }
    if (FAMILY == MINIFLOAT) {
        const i32 power = ((BITS(amax, i32) + SCALE_CARRY) & EXPONENT) - (LARGEST_LEVEL_LOG2 << 23);
        block.scale = UE8M0_SCALES ? BITS(power, float) : amax / LARGEST_LEVEL;
    }
    if (FAMILY == RANGE) {
        if (SYMMETRIC_RANGE) low = -amax, high = amax;
        block.scale = round_to((high - low) / LARGEST_CODE, SCALE.dtype);
        block.zero_point = smaller(rne(-low / block.scale), LARGEST_CODE)[0];
        if (SYMMETRIC_RANGE) block.zero_point = ZERO_BLOCK_CODE;
        block.is_zero |= block.scale == 0;
    }
    if (block.is_zero) block.scale = ZERO_BLOCK_SCALE, block.zero_point = ZERO_BLOCK_CODE;
    block.is_finite =
        is_finite(amax) && (UE8M0_SCALES || is_finite(round_to(block.scale, SCALE.dtype)));
    if (!block.is_finite) block.scale = NAN, block.zero_point = 0;
    return block;
}

// quantize.scaled_minifloat, in which only the tensor is zero or not finite. The scale is a code.
INLINE Block scaled_block_of(float amax, float row_scale) {
    if (!(row_scale > 0)) return (Block){};
    const f32v wanted =
        clamp(amax / LARGEST_LEVEL / row_scale, LEAST_E4M3_SCALE, LARGEST_E4M3_SCALE);
    const i32 code = drop_bits_to_even((i32v)wanted, E4M3_DROPPED_BITS)[0] - E4M3_REBIAS;
    const float factor = 1.0f / row_scale / from_e4m3(code)[0];
    return (Block){.scale = code, .prescale = 1.0f, .factor = factor, .is_finite = true};
}

INLINE i32v codebook_code(f32v x, f32v normalized) {
    i32v code = ORDER[0];
    if (SIGN_CODE) normalized = magnitude(normalized);
    EACH(i, THRESHOLD_COUNT) code = normalized > THRESHOLDS[i] ? ORDER[i + 1] : code;
    return code + ((x < 0) & SIGN_CODE);
}

// See samebits.formats.codebook.Ranks.
INLINE i32v nearest_code(f32v normalized) {
    const i32v size = min_int(max_int((i32v)magnitude(normalized), FIRST_RANK << RANK_SHIFT),
                              ((LAST_RANK + 1) << RANK_SHIFT) - 1);
    u32v entries;
    EACH(lane, LANES) entries[lane] = RANKS[(size[lane] >> RANK_SHIFT) - FIRST_RANK];
    const i32v steps = (i32v)((entries + (u32v)size) >> RANK_SHIFT);
    return normalized < 0 ? max_int(ZERO_CODE - steps, 0) : ZERO_CODE + steps;
}

// quantize.minifloat. Below the smallest normal level, the levels are evenly spaced.
INLINE i32v minifloat_code(f32v scaled) {
    const int dropped = 23 - MANTISSA_BITS, steps = 1 << MANTISSA_BITS;
    const f32v size = smaller(magnitude(scaled), LARGEST_LEVEL);
    const i32v normal = drop_bits_to_even((i32v)size, dropped) -
                        (BITS(SMALLEST_NORMAL_LEVEL, i32) >> dropped) + steps;
    const i32v subnormal = rne_int(size * (steps / SMALLEST_NORMAL_LEVEL));
    return (size < SMALLEST_NORMAL_LEVEL ? subnormal : normal) | ((i32v)scaled >> 31 & SIGN_CODE);
}

INLINE i32v symmetric_code(f32v scaled) {
    f32v code = rne(scaled);
    const f32v away = scaled + __builtin_elementwise_copysign((f32v)0.5f, scaled);
    if (TIES_AWAY) code = magnitude(scaled - code) == 0.5f ? away : code;
    return rne_int(clamp(code, -LIMIT, LIMIT));
}

INLINE i32v code_of(f32v x, Block block) {
    if (!block.is_finite) return 0;
    if (block.is_zero) return FAMILY == RANGE ? ZERO_BLOCK_CODE : ZERO_CODE;
    const f32v scaled = x * block.prescale * block.factor;
    if (FAMILY == CODEBOOK) return codebook_code(x, scaled);
    if (FAMILY == NEAREST) return nearest_code(scaled);
    if (FAMILY == MINIFLOAT) return minifloat_code(x / block.scale);
    if (FAMILY == SCALED_MINIFLOAT) return minifloat_code(scaled);
    if (FAMILY == SYMMETRIC) return symmetric_code(scaled);
    return rne_int(clamp(rne(x / block.scale) + block.zero_point, 0, LARGEST_CODE));
}

KERNEL(quantize, Quantize) {
    const Tensor w = a->w;
    float x[BUFFER_ELEMS + LANES];
    u8 codes[BUFFER_ELEMS];
    i64 scale_row = first / w.line_sub_blocks, across = first % w.line_sub_blocks;
    for (i64 item = first; item < end; ++item) {
        i64 line = scale_row, rows = 1;
        if (BLOCK_ROWS > 1) {
            const i64 within = scale_row % w.matrix_scale_rows * BLOCK_ROWS;
            line = scale_row / w.matrix_scale_rows * w.matrix_rows + within;
            rows = MIN(w.matrix_rows - within, BLOCK_ROWS);
        }
        const i64 start = across * w.sub_block_elems;
        const i64 stop = MIN(start + w.sub_block_elems, w.line_elems);
        if (++across == w.line_sub_blocks) across = 0, ++scale_row;
#define EACH_PIECE                                 \
    for (i64 row = line; row < line + rows; ++row) \
        for (i64 at = start, count; (count = MIN(stop - at, BUFFER_ELEMS)) > 0; at += count)

        i32v peaks = 0;
        f32v lows = 0, highs = 0;
        EACH_PIECE {
            gather(&a->x, row * w.line_elems + at, count, x);
            ROLLED for (i64 i = 0; i < count; i += LANES) {
                const f32v values = READ(f32v, x + i);
                peaks = track_amax(peaks, values);
                lows = smaller(values, lows), highs = larger(values, highs);
            }
        }
        const float amax = amax_of(peaks);
        const Block block =
            FAMILY == SCALED_MINIFLOAT
                ? scaled_block_of(amax, load_one(float_place(ROW_SCALE, &w, line), 0))
                : block_of(amax, -amax_of((i32v)magnitude(lows)), amax_of((i32v)highs));

        i32v sums = 0;
        EACH_PIECE {
            if (rows > 1 || stop - start > BUFFER_ELEMS)
                gather(&a->x, row * w.line_elems + at, count, x);
            ROLLED for (i64 i = 0; i < count; i += LANES) {
                const i32v code = code_of(READ(f32v, x + i), block);
                WRITE(codes + i, CONVERT(code, u8n));
                sums += code;
            }
            const i64 stored = at + count < w.line_elems ? count : w.line_codes - at;
            ROLLED for (i64 i = count; i < stored; ++i)
                codes[i] = ZERO_CODE;
            pack(CODE, &w, row * w.line_codes + at, stored, codes, false);
        }

        if (UE8M0_SCALES)
            *record_of(SCALE, &w, item) = BITS(block.scale, i32) >> 23;
        else if (E4M3_SCALES)
            *record_of(SCALE, &w, item) = block.scale;
        else
            store_one(float_place(SCALE, &w, item), 0, block.scale);
        if (ZERO_POINT.bits) *record_of(ZERO_POINT, &w, item) = block.zero_point;
        const float sum = block.is_zero ? 0.0f : amax / LIMIT * (float)__builtin_reduce_add(sums);
        if (SUM.bits) store_one(float_place(SUM, &w, item), 0, block.is_finite ? sum : NAN);
    }
}
