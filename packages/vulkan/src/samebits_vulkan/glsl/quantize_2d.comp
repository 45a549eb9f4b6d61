#version 450
// quantize, for blocks of several rows, whose family is minifloat.
//
// A workgroup takes one block, and keeps it in registers between measuring and encoding it.
#include "types.glsl"

CONSTANT(5) uint RUN = 16u;

#define EACH_INPUT(DO) DO(0, X)
#define EACH_OUTPUT(DO) DO(1, CODE) DO(2, SCALE)
// `skipped_scale_rows` of its matrix lie before the first one.
#define ARGUMENTS                                                                     \
    uint line_elems, row_stride, column_stride, code_pitch, block_pitch, matrix_rows, \
        skipped_scale_rows
#include "memory.glsl"
#include "floats.glsl"
#include "fields.glsl"
#include "codes.glsl"
#include "scale_rows.glsl"
#include "runs.glsl"
#include "encoders.glsl"

layout(local_size_x = THREADS) in;

const uint LINE_THREADS = BLOCK_ELEMS / RUN, TURN_LINES = THREADS / LINE_THREADS;
const uint TURNS = CEIL_DIV(BLOCK_ROWS, TURN_LINES);

void main() {
    uint line_blocks = CEIL_DIV(line_elems, BLOCK_ELEMS), own = gl_LocalInvocationIndex;
    uint scale_row = gl_WorkGroupID.x / line_blocks, block = gl_WorkGroupID.x % line_blocks;
    uint skipped_lines = skipped_scale_rows * BLOCK_ROWS;
    uint line = first_line_of(skipped_scale_rows + scale_row) - skipped_lines + own / LINE_THREADS;
    uint end_line = first_line_of(skipped_scale_rows + scale_row + 1u) - skipped_lines;
    uint first = block * BLOCK_ELEMS + own % LINE_THREADS * RUN;

    float x[TURNS][RUN];
    uint valid[TURNS], largest = 0u;
    UNROLL for (uint turn = 0u; turn < TURNS; ++turn)
        valid[turn] = load_run(line + turn * TURN_LINES, end_line, first, x[turn]);
    UNROLL for (uint turn = 0u; turn < TURNS; ++turn)
        largest = max(largest, largest_magnitude(x[turn]));
    float amax = uintBitsToFloat(reduce(0u, largest, THREADS, false));
    float scale = is_finite(amax) ? minifloat_scale(amax, SCALE_CARRY) : nan();
    if (own == 0u)
        store_field(SCALE, SCALE_FIELD, scale_row * block_pitch + block,
                    downcast(SCALE_DTYPE, scale));

    UNROLL for (uint turn = 0u; turn < TURNS; ++turn) {
        uint codes[RUN];
        encode_minifloat(x[turn], scale, codes);
        [[dont_flatten]] if (!is_finite(amax) || is_below(amax, BLOCK_FLOOR)) {
            UNROLL for (uint i = 0u; i < RUN; ++i)
                codes[i] = 0u;
        }
        uint index = (line + turn * TURN_LINES) * code_pitch + first;
        store_codes(CODE, CODE_FIELD, index, valid[turn], codes);
    }
}
