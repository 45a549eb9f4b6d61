#version 450
// quantize, where a block is a whole row or the whole tensor, so that x is read twice.
//
// A workgroup takes `span_elems` columns of ROWS rows. If that is all of its rows, it measures and
// encodes them, and the second read comes from the cache. Otherwise three dispatches clear,
// measure and encode, and workgroups meet in an integer maximum, whose order does not matter.
#include "types.glsl"

CONSTANT(3) bool MEASURES = false;
CONSTANT(4) bool ENCODES = false;
CONSTANT(5) uint RUN = 16u;

// LARGEST is the workspace that the maximum is taken in, and AMAX the same once it is complete.
#define EACH_INPUT(DO) DO(0, X) DO(1, AMAX)
#define EACH_OUTPUT(DO) DO(2, CODE) DO(3, SCALE) DO(4, LARGEST)
#define ARGUMENTS \
    uint lines, line_elems, row_stride, column_stride, code_pitch, span_elems, line_spans, scales
#include "memory.glsl"
#include "floats.glsl"
#include "fields.glsl"
#include "codes.glsl"
#include "runs.glsl"
#include "encoders.glsl"

layout(local_size_x = THREADS) in;

// Those that share a scale. Reducing over them all saves atomics on one word.
const uint SCALE_THREADS = SCALE_STRIDE == 0u ? THREADS : ROW_THREADS;

const uint TURN_ELEMS = ROW_THREADS * RUN;

// A patch takes every thread, as long as any has a run in it.
bool takes_part(uint first, uint end) { return first - (ROWS > 1u ? patch_column() : 0u) < end; }

uint measure_runs(uint line, uint start, uint end) {
    uint largest = 0u;
    for (uint first = start; first < end; first += TURN_ELEMS) {
        float x[RUN];
        load_run(line, lines, first, x);
        largest = max(largest, largest_magnitude(x));
    }
    return largest;
}

// A thread loads the same lines of every patch. So it keeps their largest magnitudes as they are
// stored, and only those are transposed.
uint measure_patches(uint line, uint start, uint end) {
    const uint HIGH = X_BYTES == 2u ? 0x7fff0000u : MAGNITUDE, LOW = X_BYTES == 2u ? 0x7fffu : 0u;
    uvec4 high = uvec4(0u), low = uvec4(0u);
    for (uint first = start; takes_part(first, end); first += TURN_ELEMS) {
        fetch_patch(line, lines, first);
        UNROLL for (uint turn = 0u; turn < PATCH_TURNS; ++turn)
            high = max(high, fetched[turn] & HIGH), low = max(low, fetched[turn] & LOW);
    }
    UNROLL for (uint turn = 0u; turn < PATCH_TURNS; ++turn)
        fetched[turn] = high | low;
    float x[RUN];
    transpose_patch(x);
    return largest_magnitude(x);
}

void main() {
    if (!MEASURES && !ENCODES) {
        if (gl_GlobalInvocationID.x < scales) store_item(LARGEST, 4u, gl_GlobalInvocationID.x, 0u);
        return;
    }
    // The second pass walks backwards, since what the first read last is still in the cache.
    uint group = MEASURES ? gl_WorkGroupID.x : gl_NumWorkGroups.x - 1u - gl_WorkGroupID.x;
    uvec2 place = locate_stretch(group, lines, line_spans);
    uint line = place.x, span = place.y * span_elems, end = min(span + span_elems, line_elems);
    uint start = span + patch_column(), block = line * SCALE_STRIDE;

    uint largest = 0u;
    if (MEASURES) {
        largest = ROWS > 1u ? measure_patches(line, start, end) : measure_runs(line, start, end);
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
        uint bits = downcast_number(SCALE_DTYPE, symmetric_scale(amax));
        store_field(SCALE, SCALE_FIELD, block, is_finite(amax) ? bits : nan_bits(SCALE_DTYPE));
    }
    bool has_codes = is_finite(amax) && !is_below(amax, BLOCK_FLOOR);
    float multiplier = has_codes ? symmetric_multiplier(amax) : 0.0;
    if (ROWS > 1u) fetch_patch(line, lines, start);
    for (uint first = start; takes_part(first, end); first += TURN_ELEMS) {
        float x[RUN];
        uint codes[RUN];
        if (ROWS > 1u) {
            transpose_patch(x);
            // The next patch is on its way while this one is encoded.
            if (takes_part(first + TURN_ELEMS, end)) fetch_patch(line, lines, first + TURN_ELEMS);
        } else {
            load_run(line, lines, first, x);
        }
        [[dont_flatten]] if (!has_codes) {
            UNROLL for (uint i = 0u; i < RUN; ++i)
                x[i] = 0.0;
        }
        encode_symmetric(x, amax, multiplier, codes);
        store_codes(CODE, CODE_FIELD, line * code_pitch + first, valid_in_run(line, lines, first),
                    codes);
    }
}
