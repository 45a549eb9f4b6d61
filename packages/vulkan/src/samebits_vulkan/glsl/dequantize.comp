#version 450
// dequantize, for every format (dequantize.value).
//
// A run of RUN elements is one wide store, and a span of RUNS runs shares its scales. Each thread
// works out the factors of one span, and the runs are dealt out in turns, so that stores are
// coalesced.
#include "types.glsl"

CONSTANT(0) uint OUT_DTYPE = FLOAT32;
CONSTANT(1) uint RUNS = 1u;
CONSTANT(2) bool ONE_LINE = false;
// Whether the line is whole records that go through shared memory (staged_codes.glsl).
CONSTANT(3) bool STAGED = false;

#define RUN DEQUANTIZE_RUN_ELEMS
#define EACH_INPUT(DO)                                                                  \
    DO(0, CODE)                                                                         \
    DO(1, SCALE)                                                                        \
    DO(2, SUB_SCALE_OR_NESTED_SCALE) DO(3, MINIMUM_OR_NESTED_OFFSET) DO(4, SUB_MINIMUM) \
        DO(5, ZERO_POINT_OR_LOOKUP) DO(6, GROUP)
#define EACH_OUTPUT(DO) DO(7, OUT)
// `skipped_lines` of its sheet lie before the first line, and `skipped_blocks` of its outer block
// before the first block.
#define ARGUMENTS                                                                               \
    uint lines, line_elems, code_pitch, sub_block_pitch, out_pitch, sheet_lines, skipped_lines, \
        skipped_blocks
#include "memory.glsl"
#include "floats.glsl"
#include "fields.glsl"
#include "scales.glsl"
#include "bands.glsl"
#include "staged_codes.glsl"

const uint SUB_SCALE = SUB_SCALE_OR_NESTED_SCALE, NESTED_SCALE = SUB_SCALE_OR_NESTED_SCALE;
const uint MINIMUM = MINIMUM_OR_NESTED_OFFSET, NESTED_OFFSET = MINIMUM_OR_NESTED_OFFSET;
const uint ZERO_POINT = ZERO_POINT_OR_LOOKUP, LOOKUP = ZERO_POINT_OR_LOOKUP;

layout(local_size_x = THREADS) in;

const uint SPAN = RUN * RUNS, OUT_BYTES = ITEM_BYTES(OUT_DTYPE), QUAD_ELEMS = 16u / OUT_BYTES;

struct Factors {
    float scale, minimum;
    uint zero_point;
};

shared float table[LARGER(TABLE_SIZE, 1u)], scales[THREADS], minimums[THREADS];
shared uint zero_points[THREADS];

uint stored_bits(uint slot, Field f, uint sub_block) {
    return load_field(slot, f,
                      SUB_BLOCK_ELEMS == 0u ? sub_block : sub_block / (f.elems / SUB_BLOCK_ELEMS));
}

float load_scale(uint sub_block) {
    uint bits = stored_bits(SCALE, SCALE_FIELD, sub_block);
    if (NESTED) {
        return nested_scale(uintBitsToFloat(load_word(LOOKUP, bits)),
                            load_word(NESTED_SCALE, (skipped_blocks + sub_block) / OUTER_BLOCKS),
                            load_word(NESTED_OFFSET, 0u));
    }
    return UE8M0_SCALES ? read_scale(FLOAT32, widen_ue8m0(bits), SCALE_FLOOR)
                        : read_scale(SCALE_DTYPE, bits, SCALE_FLOOR);
}

Factors load_factors(uint sub_block) {
    Factors f = Factors(load_scale(sub_block), 0.0, 0u);
    if (HAS_SUB_SCALE)
        f.scale *= widen(SUB_SCALE_DTYPE, stored_bits(SUB_SCALE, SUB_SCALE_FIELD, sub_block));
    if (HAS_MINIMUM) {
        f.minimum =
            read_scale(MINIMUM_DTYPE, stored_bits(MINIMUM, MINIMUM_FIELD, sub_block), SCALE_FLOOR);
        if (HAS_SUB_MINIMUM)
            f.minimum *= float(stored_bits(SUB_MINIMUM, SUB_MINIMUM_FIELD, sub_block));
        // So that the scale alone tells whether the values are NaN.
        if (is_nan(f.minimum)) f.scale = nan();
    }
    if (HAS_ZERO_POINT)
        f.zero_point = stored_bits(ZERO_POINT, ZERO_POINT_FIELD, sub_block) & LARGEST_CODE;
    return f;
}

// Of a code that starts at `bit`. It goes into a rounder whose unit is that bit, and subtracting
// that also takes off the offset or the zero point, and 128 from a signed code's complement.
float level_of(uint code, uint bit, uint zero_point) {
    if (TABLE_SIZE > 0u) return table[code >> bit];
    const uint FLIP = CODE_DTYPE == INT8 ? 0x80u : 0u;
    uint rounder = uint(ROUNDER_BITS) - (bit << 23u);
    return uintBitsToFloat(code ^ (rounder | FLIP << bit)) -
           uintBitsToFloat(rounder + (FLIP + OFFSET + zero_point << bit));
}

float decode(uint code, uint bit, Factors f) {
    float level = level_of(code, bit, f.zero_point);
    float value =
        HAS_DIVISOR ? (level * (f.scale * DIVISOR_BEFORE)) * DIVISOR_AFTER : level * f.scale;
    return HAS_MINIMUM ? value - f.minimum : value;
}

// An f16 scale keeps every value far from overflow.
const bool MODERATE_BF16 = OUT_DTYPE == BFLOAT16 && SCALE_DTYPE == FLOAT16;

// For a scale that is not NaN.
void decode_run(uint codes[RUN], Factors f, out uint bits[RUN]) {
    float values[RUN], sum = 0.0;
    UNROLL for (uint i = 0u; i < RUN; ++i) {
        values[i] = decode(codes[i], code_bit(i), f);
        sum += values[i];
        bits[i] = MODERATE_BF16 ? floatBitsToUint(round_to_bits(values[i], 8u)) >> 16u
                                : narrow_number(OUT_DTYPE, values[i]);
    }
    // No encoder writes a level that is NaN, so one test of the sum serves the run.
    [[dont_flatten]] if (HAS_NAN_LEVELS && is_nan(sum)) {
        UNROLL for (uint i = 0u; i < RUN; ++i)
            bits[i] = narrow(OUT_DTYPE, values[i]);
    }
}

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
        Factors f = load_factors(run.line * sub_block_pitch + min(group, sub_block_pitch - 1u));
        bits[i] = narrow(OUT_DTYPE, decode(codes[i], 0u, f));
    }
}

void store_run(Run run, uint bits[RUN], bool all_nan) {
    UNROLL for (uint done = 0u; done < RUN; done += QUAD_ELEMS) {
        uvec4 chunk = uvec4(0u);
        UNROLL for (uint i = 0u; i < QUAD_ELEMS; ++i)
            put_item(chunk, 8u * OUT_BYTES, i, bits[done + i]);
        if (all_nan) chunk = uvec4(nan_bits(OUT_DTYPE) * (OUT_BYTES == 2u ? 0x10001u : 1u));
        uint offset = (run.line * out_pitch + run.first + done) * OUT_BYTES;
        store_chunk(OUT, offset, 16u, chunk, valid_items(done, run.valid, QUAD_ELEMS) * OUT_BYTES);
    }
}

void main() {
    uint own = gl_LocalInvocationIndex;
    // All the codes are asked for before any is used, to keep enough loads in flight.
    uint codes[RUNS][RUN];
    if (STAGED) {
        fetch_records();
    } else {
        UNROLL for (uint r = 0u; r < RUNS; ++r) {
            Run run = locate(r * THREADS + own);
            load_codes(CODE, CODE_FIELD, run.line * code_pitch + run.first, run.valid, codes[r]);
        }
    }
    float own_level = 0.0;
    if (own < TABLE_SIZE)
        own_level =
            TABLE_SIZE > MOST_TABLE_SIZE ? uintBitsToFloat(load_word(LOOKUP, own)) : TABLE(own);
    Run span = locate(own * RUNS);
    if (!HAS_GROUP && span.valid > 0u) {
        uint in_line = SUB_BLOCK_ELEMS == 0u ? 0u : span.first / LARGER(SUB_BLOCK_ELEMS, 1u);
        uint band = BLOCK_ROWS == 1u
                        ? span.line
                        : band_of(skipped_lines + span.line) - skipped_lines / BLOCK_ROWS;
        Factors f = load_factors(band * sub_block_pitch + in_line);
        scales[own] = f.scale;
        if (HAS_MINIMUM) minimums[own] = f.minimum;
        if (HAS_ZERO_POINT) zero_points[own] = f.zero_point;
    }
    if (own < TABLE_SIZE) table[own] = own_level;
    if (STAGED) share_records();
    barrier();

    UNROLL for (uint r = 0u; r < RUNS; ++r) {
        Run run = locate(r * THREADS + own);
        if (run.valid > 0u) {
            uint at = (r * THREADS + own) / RUNS, bits[RUN];
            Factors f = Factors(scales[at], HAS_MINIMUM ? minimums[at] : 0.0,
                                HAS_ZERO_POINT ? zero_points[at] : 0u);
            if (STAGED) staged_codes(r, codes[r]);
            if (HAS_GROUP)
                decode_by_groups(run, codes[r], bits);
            else
                decode_run(codes[r], f, bits);
            store_run(run, bits, !HAS_GROUP && is_nan(f.scale));
        }
    }
}
