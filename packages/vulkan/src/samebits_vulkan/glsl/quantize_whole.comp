#version 450
// quantize, where a block is a whole row or the whole tensor, so that x is read twice.
//
// A workgroup takes `span_elems` columns of ROWS rows. If that is all of its rows, it measures and
// encodes them, and the second read comes from the cache. Otherwise three dispatches clear,
// measure and encode, and workgroups meet in an integer maximum, whose order does not matter.
#include "types.glsl"

CONSTANT(3) bool MEASURES = false;
CONSTANT(4) bool ENCODES = false;

#define RUN QUANTIZE_RUN_ELEMS
// LARGEST is the workspace that the maximum is taken in, and AMAX the same once it is complete.
#define EACH_INPUT(DO) DO(0, X) DO(1, AMAX)
#define EACH_OUTPUT(DO) DO(2, CODE) DO(3, SCALE) DO(4, LARGEST)
#define ARGUMENTS \
    uint lines, line_elems, row_stride, column_stride, code_pitch, span_elems, line_spans, scales
#include "memory.glsl"
#include "floats.glsl"
#include "fields.glsl"
#include "runs.glsl"
#include "encoders.glsl"

layout(local_size_x = THREADS) in;

// Those that share a scale. Reducing over them all saves atomics on one word.
const uint SCALE_THREADS = SCALE_STRIDE == 0u ? THREADS : ROW_THREADS;

// A patch takes every thread, as long as any has a run in it.
bool takes_part(uint first, uint end) { return first - (ROWS > 1u ? patch_column() : 0u) < end; }

void main() {
    if (!MEASURES && !ENCODES) {
        if (gl_GlobalInvocationID.x < scales) store_item(LARGEST, 4u, gl_GlobalInvocationID.x, 0u);
        return;
    }
    // The second pass walks backwards, since what the first read last is still in the cache.
    uint group = MEASURES ? gl_WorkGroupID.x : gl_NumWorkGroups.x - 1u - gl_WorkGroupID.x;
    uint line = group / line_spans * ROWS + patch_line();
    uint span = group % line_spans * span_elems, end = min(span + span_elems, line_elems);
    uint start = span + patch_column(), block = line * SCALE_STRIDE;
    float x[RUN];

    uint largest = 0u;
    if (MEASURES) {
        for (uint first = start; takes_part(first, end); first += ROW_THREADS * RUN) {
            load_run(line, lines, first, x);
            largest = max(largest, largest_magnitude(x));
        }
        largest = reduce(0u, largest, SCALE_THREADS, false);
    }
    if (!ENCODES) {
        if (line < lines && gl_LocalInvocationIndex % SCALE_THREADS == 0u)
            atomicMax(LARGEST_1[address_of(LARGEST, 4u * block) / 4u], largest);
        return;
    }

    if (!MEASURES && line < lines) largest = load_item(AMAX, 4u, block);
    float amax = uintBitsToFloat(largest);
    // `scales` is 0 in the parts of a split tensor that leave its scales to another.
    if (start == 0u && line < scales) {
        uint bits = narrow_number(SCALE_DTYPE, symmetric_scale(amax));
        store_field(SCALE, SCALE_FIELD, block, is_finite(amax) ? bits : nan_bits(SCALE_DTYPE));
    }
    for (uint first = start; takes_part(first, end); first += ROW_THREADS * RUN) {
        uint valid = load_run(line, lines, first, x), codes[RUN];
        encode_symmetric(x, amax, codes);
        [[dont_flatten]] if (!is_finite(amax) || is_below(amax, BLOCK_FLOOR)) {
            UNROLL for (uint i = 0u; i < RUN; ++i)
                codes[i] = 0u;
        }
        store_codes(CODE, CODE_FIELD, line * code_pitch + first, valid, codes);
    }
}
