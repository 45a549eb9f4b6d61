#version 450
// quantize, for every format with blocks of a fixed size.
//
// A thread takes RUN consecutive elements, and the threads of a block reduce among themselves.
#include "types.glsl"

// Where a block is one record, as in ggml, the codes are badly aligned. In one line the workgroup's
// records are adjacent, though, so it builds them in shared memory and stores them wide.
CONSTANT(3) bool STAGED = false;

#define RUN QUANTIZE_RUN_ELEMS
const uint BLOCK_THREADS = LARGER(BLOCK_ELEMS / RUN, 1u), GROUP_BLOCKS = THREADS / BLOCK_THREADS;
const uint STAGE_BYTES = STAGED ? GROUP_BLOCKS * CODE_RECORD_BYTES : 1u;
#define STAGE_WORDS CEIL_DIV(STAGE_BYTES, 16u) * 4u

#define EACH_INPUT(DO) DO(0, X)
#define EACH_OUTPUT(DO) DO(1, CODE) DO(2, SCALE) DO(3, ZERO_POINT) DO(4, SUM)
#define ARGUMENTS uint lines, line_elems, row_stride, column_stride, code_pitch, block_pitch
#include "memory.glsl"
#include "floats.glsl"
#include "fields.glsl"
#include "encoders.glsl"
#include "records.glsl"

layout(local_size_x = THREADS) in;

shared float cell_thresholds[CELLS];
shared uint cell_codes[CELLS];

// The barrier of the reduction comes between this and its use.
void share_cells() {
    uint own = gl_LocalInvocationIndex;
    if (own < CELLS) cell_thresholds[own] = CELL_THRESHOLDS(own), cell_codes[own] = CELL_CODES(own);
}

// Counts the thresholds below a value with one comparison, by the cells of `samebits.codebook`.
void encode_codebook(float x[RUN], float amax, out uint codes[RUN]) {
    UNROLL for (uint i = 0u; i < RUN; ++i) {
        // From the input, since the product may underflow.
        codes[i] = floatBitsToUint(x[i]) >= (SIGN | SMALLEST_NORMAL) ? SIGN_CODE : 0u;
    }
    float reciprocal = prescaled_reciprocal(x, amax);
    UNROLL for (uint i = 0u; i < RUN; ++i) {
        float normalized = (SIGN_CODE != 0u ? abs(x[i]) : x[i]) * reciprocal;
        uint cell = floatBitsToUint(normalized * CELL_SCALE + (ROUNDER + CELLS / 2u)) % CELLS;
        uint both = cell_codes[cell];
        codes[i] |= normalized > cell_thresholds[cell] ? both >> 8u : both & 0xffu;
    }
}

// rne(x / scale), for a quotient below 32, without dividing. The product with a guessed reciprocal
// finds the nearest halfway point. That point times a 16-bit scale is exact, and a rounded quotient
// lies on the same side of it as the true one.
int nearest_steps(float x, float scale, float reciprocal) {
    float below = (x * reciprocal - 0.5) + ROUNDER;
    float halfway = ((below - ROUNDER) + 0.5) * scale;
    bool up = (floatBitsToInt(below) & 1) == 1 ? x >= halfway : x > halfway;
    return floatBitsToInt(below) - ROUNDER_BITS + int(up);
}

// Gives the zero point.
uint encode_range(float x[RUN], float depth, float scale, out uint codes[RUN]) {
    float reciprocal = guess_reciprocal(scale);
    int zero_point = min(nearest_steps(depth, scale, reciprocal), int(LARGEST_CODE));
    UNROLL for (uint i = 0u; i < RUN; ++i) {
        codes[i] =
            uint(clamp(nearest_steps(x[i], scale, reciprocal) + zero_point, 0, int(LARGEST_CODE)));
    }
    return uint(zero_point);
}

// The bits of max(0, max x) and of -min(0, min x), over the block.
uvec2 reduce_range(float x[RUN]) {
    int high = 0;
    uint low = SIGN;
    UNROLL for (uint i = 0u; i < RUN; ++i) {
        high = max(high, floatBitsToInt(x[i])), low = max(low, floatBitsToUint(x[i]));
    }
    return uvec2(reduce(0u, uint(high), BLOCK_THREADS, false),
                 reduce(1u, low - SIGN, BLOCK_THREADS, false));
}

void store_records(uint codes[RUN], uint scale_bits, uint blocks) {
    uint own = gl_LocalInvocationIndex;
    store_codes(STAGE, CODE_FIELD, own * RUN, RUN, codes);
    if (own % BLOCK_THREADS == 0u) store_field(STAGE, SCALE_FIELD, own / BLOCK_THREADS, scale_bits);
    store_stage(blocks);
}

void main() {
    uint line_blocks = CEIL_DIV(line_elems, BLOCK_ELEMS), line_runs = line_blocks * BLOCK_THREADS;
    uint run = gl_GlobalInvocationID.x / ROWS;
    uint row_group = lines <= ROWS ? uint(run >= line_runs) : run / line_runs;
    uint line = row_group * ROWS + gl_LocalInvocationIndex % ROWS;
    uint first = (run - row_group * line_runs) * RUN;
    float x[RUN];
    uint valid = load_run(line, first, x);

    if (FAMILY == FAMILY_CODEBOOK) share_cells();
    if (STAGED) clear_stage();
    uvec2 range = FAMILY == FAMILY_RANGE
                      ? reduce_range(x)
                      : uvec2(reduce(0u, largest_magnitude(x), BLOCK_THREADS, false));
    float amax = uintBitsToFloat(max(range.x, range.y)), scale;
    bool is_zero = is_below(amax, BLOCK_FLOOR), finite = is_finite(amax);
    uint codes[RUN], zero_point = 0u, zero_block_code = ZERO_CODE;
    if (FAMILY == FAMILY_CODEBOOK) {
        scale = is_zero ? 0.0 : amax;
        encode_codebook(x, amax, codes);
    } else if (FAMILY == FAMILY_SYMMETRIC) {
        scale = symmetric_scale(amax);
        encode_symmetric(x, amax, codes);
    } else {
        float depth = uintBitsToFloat(range.y), width = uintBitsToFloat(range.x) + depth;
        finite = finite && is_finite(width);
        scale = is_zero ? 0.0 : round_to(SCALE_DTYPE, divide(width, float(LARGEST_CODE)));
        is_zero = magnitude_bits(scale) == 0u;
        zero_block_code = ZERO_BLOCK_CODE;
        zero_point = encode_range(x, depth, scale, codes);
    }

    uint scale_bits = narrow_number(SCALE_DTYPE, scale);
    finite = finite && is_finite(widen(SCALE_DTYPE, scale_bits));
    [[dont_flatten]] if (!finite || is_zero || valid < RUN) {
        if (!finite) scale_bits = nan_bits(SCALE_DTYPE);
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

    if (STAGED) {
        store_records(codes, scale_bits, line_blocks);
    } else if (line < lines) {
        store_codes(CODE, CODE_FIELD, line * code_pitch + first, PADDED ? RUN : valid, codes);
        if (first % BLOCK_ELEMS == 0u) {
            uint block = line * block_pitch + first / BLOCK_ELEMS;
            uint sum_bits = finite ? floatBitsToUint(scale * float(int(code_sum))) : NAN_F32;
            store_field(SCALE, SCALE_FIELD, block, scale_bits);
            if (HAS_SUM) store_field(SUM, SUM_FIELD, block, sum_bits);
            if (HAS_ZERO_POINT) store_field(ZERO_POINT, ZERO_POINT_FIELD, block, zero_point);
        }
    }
}
