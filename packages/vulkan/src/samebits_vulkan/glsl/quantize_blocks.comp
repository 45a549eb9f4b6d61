#version 450
// quantize, for every format with blocks of a fixed size within a line.
//
// A thread takes RUN consecutive elements, and the threads of a block reduce among themselves.
#include "types.glsl"

// Where a block is one record, as in ggml, the codes are badly aligned. In one line the workgroup's
// records are adjacent, though, so it builds them in shared memory and stores them wide. It does
// the same for scales of one byte, which would each take two atomics.
CONSTANT(3) bool STAGED = false;
CONSTANT(5) uint RUN = 16u;

const uint BLOCK_THREADS = LARGER(BLOCK_ELEMS / RUN, 1u), GROUP_BLOCKS = THREADS / BLOCK_THREADS;
const bool HAS_RECORDS = SCALE_PIECE_COUNT > 0u;
const uint STAGED_BLOCK_BYTES = HAS_RECORDS ? CODE_RECORD_BYTES : ITEM_BYTES(SCALE_DTYPE);
const uint STAGE_BYTES = STAGED ? GROUP_BLOCKS * STAGED_BLOCK_BYTES : 1u;
#define STAGE_WORDS CEIL_DIV(STAGE_BYTES, 16u) * 4u

#define EACH_INPUT(DO) DO(0, X) DO(1, LOOKUP_OR_ROW_SCALE)
#define EACH_OUTPUT(DO) DO(2, CODE) DO(3, SCALE) DO(4, ZERO_POINT) DO(5, SUM)
// The carry is here and not a constant, so that the scale rules share pipelines.
#define ARGUMENTS \
    uint lines, line_elems, row_stride, column_stride, code_pitch, block_pitch, scale_carry
#include "memory.glsl"

// Every row has the same scale, which row_scales.comp has stored by now.
const uint LOOKUP = LOOKUP_OR_ROW_SCALE, ROW_SCALE = LOOKUP_OR_ROW_SCALE;

#include "floats.glsl"
#include "scales.glsl"
#include "fields.glsl"
#include "codes.glsl"
#include "runs.glsl"
#include "encoders.glsl"
#include "codebooks.glsl"
#include "records.glsl"

layout(local_size_x = THREADS) in;

// rne(x / scale), for a quotient below 32, without dividing. A guess finds the nearest multiple of
// 1/2, whose product with a 16-bit scale is exact. So the remainder is zero at a tie. Anywhere else
// it is at least x's last bit, which is enough to move the sum off that multiple.
int nearest_steps(float x, float scale, float reciprocal) {
    float near = (x * reciprocal + 0.5 * ROUNDER) - 0.5 * ROUNDER;
    return nearest_integer(near + (x - near * scale) * reciprocal);
}

// Gives the zero point.
uint encode_range(float x[RUN], float depth, float scale, out uint codes[RUN]) {
    // An f16 scale is moderate. Any other is made so, to keep subnormals out of the remainder.
    if (SCALE_DTYPE != FLOAT16) {
        float unit = inverse_power_of(scale);
        scale *= unit, depth *= unit;
        UNROLL for (uint i = 0u; i < RUN; ++i)
            x[i] *= unit;
    }
    float reciprocal = guess_reciprocal(scale);
    int zero_point = SYMMETRIC_RANGE ? int(ZERO_BLOCK_CODE)
                               : min(nearest_steps(depth, scale, reciprocal), int(LARGEST_CODE));
    UNROLL for (uint i = 0u; i < RUN; ++i) {
        codes[i] =
            uint(clamp(nearest_steps(x[i], scale, reciprocal) + zero_point, 0, int(LARGEST_CODE)));
    }
    return uint(zero_point);
}

uvec2 reduce_range(float x[RUN]) {
    uvec2 own = range_of(x);
    return uvec2(reduce(0u, own.x, BLOCK_THREADS, false), reduce(1u, own.y, BLOCK_THREADS, false));
}

void store_staged(uint codes[RUN], uint scale_bits, uint blocks) {
    uint own = gl_LocalInvocationIndex;
    if (HAS_RECORDS) store_codes(STAGE, CODE_FIELD, own * RUN, RUN, codes);
    if (own % BLOCK_THREADS == 0u) store_field(STAGE, SCALE_FIELD, own / BLOCK_THREADS, scale_bits);
    store_stage(HAS_RECORDS ? CODE : SCALE, blocks * STAGED_BLOCK_BYTES);
}

// A thread's line and first column. Lines are counted as whole blocks, or as whole patches.
uvec2 locate(uint line_runs) {
    if (ROWS == 1u) return locate_run(line_runs, STAGED);
    uvec2 place = locate_stretch(gl_WorkGroupID.x, lines, CEIL_DIV(line_runs, ROW_THREADS));
    return uvec2(place.x, place.y * (ROW_THREADS * RUN) + patch_column());
}

void main() {
    uint line_blocks = CEIL_DIV(line_elems, BLOCK_ELEMS);
    uvec2 place = locate(line_blocks * BLOCK_THREADS);
    uint line = place.x, first = place.y;
    float x[RUN];
    uint valid = load_run(line, lines, first, x);

    // A barrier comes between these and their use: the reduction's, if there is one.
    if (FAMILY == FAMILY_CODEBOOK) share_cells();
    if (FAMILY == FAMILY_NEAREST) share_ranks();
    if (STAGED) clear_stage();
    if (BLOCK_THREADS == 1u) barrier();
    uvec2 range = FAMILY == FAMILY_RANGE && !SYMMETRIC_RANGE
                      ? reduce_range(x)
                      : uvec2(reduce(0u, largest_magnitude(x), BLOCK_THREADS, false));
    float amax = uintBitsToFloat(max(range.x, range.y)), scale;
    bool is_zero = is_below(amax, BLOCK_FLOOR), finite = is_finite(amax);
    uint codes[RUN], zero_point = 0u, zero_block_code = ZERO_CODE;
    if (FAMILY == FAMILY_CODEBOOK) {
        scale = is_zero ? 0.0 : amax;
        encode_codebook(x, amax, codes);
    } else if (FAMILY == FAMILY_NEAREST) {
        scale = is_zero ? 0.0 : amax;
        encode_nearest(x, amax, codes);
    } else if (FAMILY == FAMILY_MINIFLOAT) {
        scale = minifloat_scale(amax, scale_carry);
        encode_minifloat(x, scale, codes);
    } else if (FAMILY == FAMILY_SCALED_MINIFLOAT) {
        float row_scale = uintBitsToFloat(load_word(ROW_SCALE, 0u));
        // The row scale alone tells a tensor of zeros from one that is not finite.
        is_zero = magnitude_bits(row_scale) == 0u || is_nan(row_scale), finite = true;
        scale = encode_scaled_minifloat(x, amax, row_scale, codes);
        if (is_zero) scale = 0.0;
    } else if (FAMILY == FAMILY_SYMMETRIC) {
        scale = symmetric_scale(amax);
        encode_symmetric(x, amax, symmetric_multiplier(amax), codes);
    } else {
        float depth = uintBitsToFloat(range.y), width = uintBitsToFloat(range.x) + depth;
        finite = finite && is_finite(width);
        scale = is_zero ? 0.0 : round_to(SCALE_DTYPE, divide(width, float(LARGEST_CODE)));
        is_zero = magnitude_bits(scale) == 0u;
        zero_block_code = ZERO_BLOCK_CODE;
        zero_point = encode_range(x, depth, scale, codes);
    }

    uint scale_bits = UE8M0_SCALES  ? floatBitsToUint(scale) >> 23u
                      : E4M3_SCALES ? e4m3_byte(scale)
                                    : downcast_number(SCALE_DTYPE, scale);
    finite = finite && is_finite(upcast(SCALE_DTYPE, scale_bits));
    [[dont_flatten]] if (!finite || is_zero || valid < RUN) {
        if (!finite) scale_bits = UE8M0_SCALES ? NAN_F32 >> 23u : nan_bits(SCALE_DTYPE);
        uint special = finite ? zero_block_code : 0u;
        if (!finite || is_zero) zero_point = special;
        UNROLL for (uint i = 0u; i < RUN; ++i) {
            codes[i] = i >= valid ? ZERO_CODE : !finite || is_zero ? special : codes[i];
        }
    }
    uint code_sum = 0u;
    if (HAS_SUM) {
        UNROLL for (uint i = 0u; i < RUN; ++i)
            code_sum += codes[i];
        code_sum = reduce(1u, code_sum, BLOCK_THREADS, true);
    }

    bool exists = line < lines && (ROWS == 1u || first < line_blocks * BLOCK_ELEMS);
    if (exists && !(STAGED && HAS_RECORDS)) {
        store_codes(CODE, CODE_FIELD, line * code_pitch + first, PADDED ? RUN : valid, codes);
        if (first % BLOCK_ELEMS == 0u) {
            uint block = line * block_pitch + first / BLOCK_ELEMS;
            uint sum_bits = finite ? floatBitsToUint(scale * float(int(code_sum))) : NAN_F32;
            if (!STAGED) store_field(SCALE, SCALE_FIELD, block, scale_bits);
            if (HAS_SUM) store_field(SUM, SUM_FIELD, block, sum_bits);
            if (HAS_ZERO_POINT) store_field(ZERO_POINT, ZERO_POINT_FIELD, block, zero_point);
        }
    }
    if (STAGED) store_staged(codes, scale_bits, line_blocks);
}
