#version 450
// dequantize, for every format but those of dequantize_records.comp.
//
// A run of RUN elements is one wide store, and a span of RUNS runs shares its scales. Each thread
// works out the factors of one span, and the runs are dealt out in turns, so that stores are
// coalesced.
#include "types.glsl"

CONSTANT(1) uint RUNS = 1u;
CONSTANT(2) bool ONE_LINE = false;

#define RUN DEQUANTIZE_RUN_ELEMS
#define EACH_INPUT(DO)               \
    DO(0, CODE)                      \
    DO(1, SCALE)                     \
    DO(2, SUB_SCALE_OR_NESTED_SCALE) \
    DO(3, MINIMUM_OR_NESTED_OFFSET)  \
    DO(4, SUB_MINIMUM_OR_ROW_SCALE) DO(5, ZERO_POINT_OR_LOOKUP) DO(6, GROUP)
#define EACH_OUTPUT(DO) DO(7, OUT)
// `skipped_lines` of its matrix lie before the first line, and `skipped_blocks` of its outer block
// before the first block.
#define ARGUMENTS                                                                               \
    uint lines, line_elems, code_pitch, sub_block_pitch, out_pitch, matrix_rows, skipped_lines, \
        skipped_blocks
#include "memory.glsl"
#include "floats.glsl"
#include "fields.glsl"
#include "codes.glsl"
#include "scales.glsl"
#include "scale_rows.glsl"

const uint SUB_SCALE = SUB_SCALE_OR_NESTED_SCALE, NESTED_SCALE = SUB_SCALE_OR_NESTED_SCALE;
const uint MINIMUM = MINIMUM_OR_NESTED_OFFSET, NESTED_OFFSET = MINIMUM_OR_NESTED_OFFSET;
const uint SUB_MINIMUM = SUB_MINIMUM_OR_ROW_SCALE, ROW_SCALE = SUB_MINIMUM_OR_ROW_SCALE;
const uint ZERO_POINT = ZERO_POINT_OR_LOOKUP, LOOKUP = ZERO_POINT_OR_LOOKUP;

#define SPANS THREADS
#define ODD_CODE_BIT 0u
#include "decoders.glsl"

layout(local_size_x = THREADS) in;

const uint SPAN = RUN * RUNS;

struct Run {
    uint line, first, valid;
};

// Lines are counted as whole spans, so that no span lies in two.
Run locate(uint in_group) {
    uint run = gl_WorkGroupID.x * (THREADS * RUNS) + in_group;
    uint line_runs = CEIL_DIV(line_elems, SPAN) * RUNS;
    uint line = ONE_LINE ? 0u : run / line_runs, first = (run - line * line_runs) * RUN;
    return Run(line, first, ONE_LINE || line < lines ? valid_items(first, line_elems, RUN) : 0u);
}

// With g_idx, each element has factors of its own.
void decode_by_groups(Run run, uint codes[RUN], out uint bits[RUN]) {
    UNROLL for (uint i = 0u; i < RUN; ++i) {
        // Core checked g_idx, but the caller can still write to the plane.
        uint group = load_item(GROUP, 4u, run.first + min(i, run.valid - 1u));
        Factors f =
            load_factors(run.line, run.line * sub_block_pitch + min(group, sub_block_pitch - 1u));
        bits[i] = downcast(OUT_DTYPE, decode(codes[i], 0u, f)) << TOP_SHIFT;
    }
}

void main() {
    uint own = gl_LocalInvocationIndex;
    // All the codes are asked for before any is used, to keep enough loads in flight.
    uint codes[RUNS][RUN];
    UNROLL for (uint r = 0u; r < RUNS; ++r) {
        Run run = locate(r * THREADS + own);
        load_codes(CODE, CODE_FIELD, run.line * code_pitch + run.first, run.valid, codes[r]);
    }
    float own_level = load_own_level();
    Run span = locate(own * RUNS);
    if (!HAS_GROUP && span.valid > 0u) {
        uint in_line = SUB_BLOCK_ELEMS == 0u ? 0u : span.first / LARGER(SUB_BLOCK_ELEMS, 1u);
        uint scale_row = BLOCK_ROWS == 1u
                             ? span.line
                             : scale_row_of(skipped_lines + span.line) - skipped_lines / BLOCK_ROWS;
        share_factors(own, load_factors(span.line, scale_row * sub_block_pitch + in_line));
    }
    if (own < TABLE_SIZE) table[own] = own_level;
    barrier();

    UNROLL for (uint r = 0u; r < RUNS; ++r) {
        Run run = locate(r * THREADS + own);
        if (run.valid > 0u) {
            Factors f = shared_factors((r * THREADS + own) / RUNS);
            uint bits[RUN];
            if (HAS_GROUP)
                decode_by_groups(run, codes[r], bits);
            else
                decode_run(codes[r], f, bits);
            store_run(run.line * out_pitch + run.first, run.valid, bits,
                      !HAS_GROUP && is_nan(f.scale));
        }
    }
}
