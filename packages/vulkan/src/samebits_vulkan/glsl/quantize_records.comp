#version 450
// quantize, for the families that take a sub-block in element order and fill whole records.
//
// A thread takes one sub-block, and merges its fields into the record.
#include "types.glsl"

// In one line the workgroup's records are adjacent, so it builds them in shared memory.
CONSTANT(3) bool STAGED = false;

#define RUN SUB_BLOCK_ELEMS
const uint SUB_BLOCKS = BLOCK_ELEMS / SUB_BLOCK_ELEMS;
const uint STAGE_BYTES = STAGED ? THREADS / SUB_BLOCKS * CODE_RECORD_BYTES : 1u;
#define STAGE_WORDS CEIL_DIV(STAGE_BYTES, 16u) * 4u

#define EACH_INPUT(DO) DO(0, X)
#define EACH_OUTPUT(DO) DO(1, CODE)
#define ARGUMENTS uint lines, line_elems, row_stride, column_stride, code_pitch
#include "memory.glsl"
#include "floats.glsl"
#include "fields.glsl"
#include "codes.glsl"
#include "runs.glsl"
#include "records.glsl"
#include "searches.glsl"

layout(local_size_x = THREADS) in;

shared vec2 fits[THREADS];

// A block's factor before it is rounded to its field, and this sub-block's multiple of it.
struct Levels {
    float factor, multiple;
};

Levels by_peak(float own, float peak) {
    float multiplier = divide(LOWEST_SUB_SCALE, peak);
    if (magnitude_bits(peak) == 0u) return Levels(0.0, 0.0);
    return Levels(divide(1.0, multiplier),
                  rounded(multiplier * own, LOWEST_SUB_SCALE, HIGHEST_SUB_SCALE));
}

Levels by_maximum(float own, float most) {
    if (magnitude_bits(most) == 0u) return Levels(0.0, 0.0);
    float multiple = rounded(divide(HIGHEST_SUB_SCALE, most) * own, 0.0, HIGHEST_SUB_SCALE);
    return Levels(divide(most, HIGHEST_SUB_SCALE), multiple);
}

// The end of quantize.table_search. Replaces the elements by their codes.
Levels encode_by_table(float own, float peak) {
    Levels scale = Levels(own, 1.0);
    if (HAS_SUB_SCALE) {
        scale.factor = divide(peak, LOWEST_SUB_SCALE);
        scale.multiple =
            rounded(reciprocal_or_zero(scale.factor) * own, LOWEST_SUB_SCALE, HIGHEST_SUB_SCALE);
    }
    float inverse = reciprocal_or_zero(scale.factor * scale.multiple);
    EACH_ELEMENT elements[i] = nearest_entry(inverse * elements[i]).code;
    return Levels(scale.factor, scale.multiple + float(SUB_SCALE_OFFSET));
}

// Replaces the elements by their codes, and gives the block's scale and minimum. The multiples are
// those that are stored.
void search(out Levels scale, out Levels minimum) {
    float peak = 0.0, searched[RUN];
    EACH_ELEMENT peak = peak_of(peak, elements[i]), searched[i] = 0.0;
    Fit fit = Fit(0.0, 0.0, 0.0, 0.0);
    if (FAMILY == FAMILY_RANGE_SEARCH)
        fit = range_search();
    else if (FAMILY == FAMILY_CODE_SEARCH && magnitude_bits(peak) != 0u)
        fit.scale = code_search(peak, searched);
    else if (FAMILY != FAMILY_CODE_SEARCH && magnitude_bits(peak) != 0u)
        fit = peak_search(peak);

    fits[gl_LocalInvocationIndex] = vec2(fit.scale, -fit.low);
    barrier();
    float peak_scale = 0.0;
    vec2 most = vec2(0.0);
    UNROLL for (uint s = 0u; s < SUB_BLOCKS; ++s) {
        vec2 other = fits[gl_LocalInvocationIndex / SUB_BLOCKS * SUB_BLOCKS + s];
        peak_scale = peak_of(peak_scale, other.x), most = max(most, other);
    }
    if (BY_TABLE) {
        scale = encode_by_table(fit.scale, peak_scale), minimum = Levels(0.0, 0.0);
        return;
    }
    scale = FAMILY == FAMILY_RANGE_SEARCH ? by_maximum(fit.scale, most.x)
                                          : by_peak(fit.scale, peak_scale);
    minimum = HAS_MINIMUM ? by_maximum(-fit.low, most.y) : Levels(0.0, 0.0);

    float step = round_to(SCALE_DTYPE, scale.factor) * scale.multiple;
    float shift = HAS_MINIMUM ? round_to(MINIMUM_DTYPE, minimum.factor) * minimum.multiple : 0.0;
    EACH_ELEMENT {
        float level = magnitude_bits(step) != 0u ? rounded_level(divide(elements[i] + shift, step))
                      : FAMILY == FAMILY_CODE_SEARCH ? searched[i]
                                                     : level_of(i, fit);
        elements[i] = magnitude_bits(peak) == 0u ? 0.0 : level + float(OFFSET);
    }
    if (SUB_SCALE_OFFSET > 0u && magnitude_bits(peak_scale) != 0u)
        scale.multiple += float(SUB_SCALE_OFFSET);
}

// The conversion to an integer, later, is the trunc() of quantize.peak and quantize.min_max.
void scale_elements(float inverse) {
    EACH_ELEMENT
        elements[i] = min(elements[i] * inverse + (float(OFFSET) + 0.5), float(LARGEST_CODE));
}

// quantize.peak. Replaces the elements by their codes. Gives the bits of the scale.
uint encode_by_peak(uvec2 range) {
    float amax = uintBitsToFloat(max(range.x, range.y)), peak = range.x > range.y ? amax : -amax;
    // The order matters only if both signs have the largest magnitude.
    [[dont_flatten]] if (range.x == range.y) {
        // Backwards, so that the first is the one that stays.
        EACH_ELEMENT {
            float element = elements[SUB_BLOCK_ELEMS - 1u - i];
            peak = abs(element) == amax ? element : peak;
        }
    }
    bool is_zero = is_below(amax, BLOCK_FLOOR);
    float step = divide(peak, -float(OFFSET));
    scale_elements(is_zero ? 0.0 : divide(1.0, step));
    return downcast_number(SCALE_DTYPE, uintBitsToFloat(is_zero ? SIGN : floatBitsToUint(step)));
}

// quantize.min_max, likewise, with the bits of the minimum.
uint encode_by_min_max(float amax, out uint minimum_bits) {
    // Beside a small minimum, a subnormal could tip a code. A zero's sign is kept on the bits.
    uint first_zero = 0u;
    EACH_ELEMENT {
        uint j = SUB_BLOCK_ELEMS - 1u - i, bits = floatBitsToUint(elements[j]);
        first_zero = (bits & EXPONENT) == 0u ? bits & SIGN : first_zero;
        elements[j] = flush(elements[j]);
    }
    float low = elements[0], high = low;
    EACH_ELEMENT low = min(low, elements[i]), high = max(high, elements[i]);
    minimum_bits = downcast_number(
        MINIMUM_DTYPE,
        uintBitsToFloat(magnitude_bits(low) == 0u ? first_zero : floatBitsToUint(low)));
    bool is_flat = is_below(amax, BLOCK_FLOOR) || is_below(high - low, BLOCK_FLOOR);
    float step = divide(high - low, float(LARGEST_CODE));
    EACH_ELEMENT elements[i] -= low;
    scale_elements(is_flat ? 0.0 : divide(1.0, step));
    return is_flat ? 0u : downcast_number(SCALE_DTYPE, step);
}

void main() {
    uvec2 place = locate_run(line_elems / RUN, STAGED);
    uint line = place.x, first = place.y;
    load_run(line, lines, first, elements);
    if (STAGED) {
        clear_stage();
        barrier();
    }
    uvec2 range = range_of(elements);
    float amax = uintBitsToFloat(reduce(0u, max(range.x, range.y), SUB_BLOCKS, false));
    bool finite = is_finite(amax);
    Levels scale = Levels(0.0, 0.0), minimum = scale;
    uint scale_bits, minimum_bits = 0u;
    if (FAMILY == FAMILY_PEAK) {
        scale_bits = encode_by_peak(range);
    } else if (FAMILY == FAMILY_MIN_MAX) {
        scale_bits = encode_by_min_max(amax, minimum_bits);
    } else {
        finite = magnitude_bits(amax) <= floatBitsToUint(SEARCH_CEILING);
        EACH_ELEMENT elements[i] = finite ? floored(elements[i], ELEMENT_FLOOR) : 0.0;
        search(scale, minimum);
        scale_bits = downcast_number(SCALE_DTYPE, scale.factor);
        if (HAS_MINIMUM) minimum_bits = downcast_number(MINIMUM_DTYPE, minimum.factor);
    }
    finite = finite && is_finite(upcast(SCALE_DTYPE, scale_bits)) &&
             is_finite(upcast(MINIMUM_DTYPE, minimum_bits));

    const uint TO = STAGED ? STAGE : CODE;
    uint index = STAGED ? gl_LocalInvocationIndex * SUB_BLOCK_ELEMS : line * code_pitch + first;
    if (line < lines) {
        uint codes[RUN];
        EACH_ELEMENT codes[i] = uint(elements[i]);
        [[dont_flatten]] if (!finite) {
            EACH_ELEMENT codes[i] = 0u;
        }
        store_codes(TO, CODE_FIELD, index, RUN, codes);
        uint sub_block = index / SUB_BLOCK_ELEMS, block = index / BLOCK_ELEMS;
        uvec2 multiples = finite ? uvec2(ivec2(scale.multiple, minimum.multiple)) : uvec2(0u);
        if (HAS_SUB_SCALE) store_field(TO, SUB_SCALE_FIELD, sub_block, multiples.x);
        if (HAS_SUB_MINIMUM) store_field(TO, SUB_MINIMUM_FIELD, sub_block, multiples.y);
        if (index % BLOCK_ELEMS == 0u) {
            store_field(TO, SCALE_FIELD, block, finite ? scale_bits : nan_bits(SCALE_DTYPE));
            if (HAS_MINIMUM)
                store_field(TO, MINIMUM_FIELD, block,
                            finite ? minimum_bits : nan_bits(MINIMUM_DTYPE));
        }
    }
    if (STAGED) store_stage(CODE, line_elems / BLOCK_ELEMS * CODE_RECORD_BYTES);
}
