// dequantize, for every format (dequantize.value).
//
// A run of RUN elements shares its scales, and is one wide store. A thread takes RUNS of them, and
// asks for all their bytes before it uses any, to keep enough loads in flight.
#include "fields.cuh"
#include "floats.cuh"

struct Arguments {
    Buffers planes;
    u8* out;
    i64 lines, line_elems, line_sub_blocks, line_codes;
};

// The stored fields of one sub-block.
struct Factors {
    u32 scale, sub_scale, minimum, sub_minimum, zero_point;
};

template <class F> DEVICE u32 load_factor(const u8* plane, u64 sub_block) {
    if constexpr (!F::present) return 0;
    return load_field<F>(plane, F::elems ? sub_block / (F::elems / larger(SUB_BLOCK_ELEMS, 1)) : sub_block);
}

DEVICE Factors load_factors(const Buffers& planes, u64 sub_block) {
    return {load_factor<Scale>(planes.scale, sub_block),
            load_factor<SubScale>(planes.sub_scale, sub_block),
            load_factor<Minimum>(planes.minimum, sub_block),
            load_factor<SubMinimum>(planes.sub_minimum, sub_block),
            load_factor<ZeroPoint>(planes.zero_point, sub_block)};
}

template <class F, class Sub> DEVICE float two_levels(u32 bits, u32 multiple) {
    const float factor = read_scale<typename F::Value>(bits);
    return Sub::present ? factor * float(multiple) : factor;
}

// `table` is this lane's entry of the format's table. Every lane of the warp must call this.
DEVICE float decode(int code, const Factors& stored, float table) {
    // Through the rounder, since a conversion instruction runs at a quarter of the rate.
    const int offset = ROUNDER_BITS - int(stored.zero_point & LARGEST_CODE);
    const float level = TABLE_SIZE ? __shfl_sync(ALL_LANES, table, code)
                                   : __int_as_float(code + offset) - ROUNDER;
    const float scale = two_levels<Scale, SubScale>(stored.scale, stored.sub_scale);
    const float value = HAS_DIVISOR ? (level * (scale * DIVISOR_BEFORE)) * DIVISOR_AFTER : level * scale;
    if constexpr (!Minimum::present) return value;
    return value - two_levels<Minimum, SubMinimum>(stored.minimum, stored.sub_minimum);
}

DEVICE void store_run(u8* out, i64 index, const float (&values)[RUN], int valid) {
    Chunk<RUN * sizeof(Out)> chunk{};
    // A NaN comes from a scale, so without g_idx the first value tells for the whole run.
    if (same<Out, float> || Group::present || values[0] != values[0]) {
#pragma unroll
        for (int i = 0; i < RUN; ++i) chunk.template put<8 * sizeof(Out)>(i, narrow<Out>(values[i]));
    } else {
#pragma unroll
        for (int i = 0; i < RUN / 2; ++i) chunk.word[i] = round_pair<Out>(values[2 * i], values[2 * i + 1]);
    }
    store_chunk(out + index * sizeof(Out), chunk, valid * sizeof(Out));
}

extern "C" __global__ void __launch_bounds__(THREADS) dequantize(const Arguments a) {
    static_assert(TABLE_SIZE <= WARP);
    const float table = TABLE[threadIdx.x % larger(TABLE_SIZE, 1)];
    const i64 line_runs = ceil_div(a.line_elems, RUN);
    i64 line[RUNS], first[RUNS];
    int valid[RUNS], codes[RUNS][RUN];
    Factors stored[RUNS] = {};
#pragma unroll
    for (int r = 0; r < RUNS; ++r) {
        const i64 run = (i64(blockIdx.x) * RUNS + r) * THREADS + threadIdx.x;
        line[r] = ONE_LINE ? 0 : quotient(run, line_runs);
        first[r] = (run - line[r] * line_runs) * RUN;
        valid[r] = ONE_LINE || line[r] < a.lines ? valid_items(first[r], a.line_elems, RUN) : 0;
        const u64 in_line = SUB_BLOCK_ELEMS ? u64(first[r]) / larger(SUB_BLOCK_ELEMS, 1) : 0;
        if (!Group::present && valid[r]) {
            stored[r] = load_factors(a.planes, line[r] * a.line_sub_blocks + in_line);
        }
        load_codes(codes[r], a.planes.code, line[r] * a.line_codes + first[r], valid[r]);
    }
#pragma unroll
    for (int r = 0; r < RUNS; ++r) {
        float values[RUN];
#pragma unroll
        for (int i = 0; i < RUN; ++i) {
            if (Group::present && i < valid[r]) {
                // Core checked g_idx, but its memory is the caller's and may have changed since.
                const i64 group = load_bits<int>(a.planes.group, first[r] + i);
                const i64 in_line = smaller(group, a.line_sub_blocks - 1);
                stored[r] = load_factors(a.planes, line[r] * a.line_sub_blocks + in_line);
            }
            values[i] = decode(codes[r][i], stored[r], table);
        }
        store_run(a.out, line[r] * a.line_elems + first[r], values, valid[r]);
    }
}
