// dequantize, for every format (dequantize.value).
//
// A run of RUN elements is one wide store, and a span of RUNS runs shares its scales. A warp takes
// 32 spans. Each lane works out the factors of one, and the runs are dealt out in turns, so that
// stores are coalesced.
#include "fields.cuh"
#include "scales.cuh"

struct Arguments {
    Buffers planes;
    u8* out;
    i64 lines, line_elems, line_sub_blocks, line_codes, sheet_lines, sheet_bands;
};

constexpr int SPAN = RUN * RUNS;
static_assert(SUB_BLOCK_ELEMS % SPAN == 0 && WARP % RUNS == 0 && TABLE_SIZE <= THREADS);

// A warp holds a small table in its lanes.
constexpr bool LARGE_TABLE = TABLE_SIZE > WARP;
__shared__ float levels[LARGE_TABLE ? TABLE_SIZE : 1];

struct Factors {
    float scale, minimum;
    int zero_point;
};

template <class F> DEVICE u32 stored_bits(const u8* plane, u64 sub_block) {
    if constexpr (!F::present) return 0;
    return load_field<F>(
        plane, F::elems ? sub_block / (F::elems / larger(SUB_BLOCK_ELEMS, 1)) : sub_block);
}

// The scale or the minimum of a sub-block: the block's, times the sub-block's if any.
template <class F, class Sub>
DEVICE float two_levels(const u8* plane, const u8* sub_plane, u64 sub_block) {
    const float factor = read_scale<F>(stored_bits<F>(plane, sub_block));
    if constexpr (!Sub::present) return factor;
    return factor * widen<typename Sub::Value>(stored_bits<Sub>(sub_plane, sub_block));
}

DEVICE Factors load_factors(const Buffers& p, u64 sub_block) {
    if constexpr (NestedScale::present)
        return {nested_scale(p, stored_bits<Scale>(p.scale, sub_block), sub_block)};
    return {two_levels<Scale, SubScale>(p.scale, p.sub_scale, sub_block),
            two_levels<Minimum, SubMinimum>(p.minimum, p.sub_minimum, sub_block),
            int(stored_bits<ZeroPoint>(p.zero_point, sub_block) & LARGEST_CODE)};
}

DEVICE Factors factors_of_lane(const Factors& own, int lane) {
    return {__shfl_sync(ALL_LANES, own.scale, lane),
            Minimum::present ? __shfl_sync(ALL_LANES, own.minimum, lane) : 0.0f,
            ZeroPoint::present ? __shfl_sync(ALL_LANES, own.zero_point, lane) : 0};
}

// `table` is this lane's entry of the format's table. Every lane of the warp must call this.
DEVICE float decode(int code, const Factors& f, float table) {
    // Through the rounder, which also subtracts the offset or the zero point.
    const float level =
        LARGE_TABLE  ? levels[code]
        : TABLE_SIZE ? __shfl_sync(ALL_LANES, table, code)
                     : __int_as_float(code + (ROUNDER_BITS - OFFSET - f.zero_point)) - ROUNDER;
    const float value =
        HAS_DIVISOR ? (level * (f.scale * DIVISOR_BEFORE)) * DIVISOR_AFTER : level * f.scale;
    return Minimum::present ? value - f.minimum : value;
}

struct Run {
    i64 line, first;
    int valid;
};

// Lines are counted as whole spans, so that no span lies in two.
DEVICE Run locate(const Arguments& a, i64 run) {
    const i64 line_runs = ceil_div(a.line_elems, SPAN) * RUNS;
    const i64 line = ONE_LINE ? 0 : quotient(run, line_runs),
              first = (run - line * line_runs) * RUN;
    return {line, first, ONE_LINE || line < a.lines ? valid_items(first, a.line_elems, RUN) : 0};
}

// The rows of a band share their scales.
DEVICE i64 band_of(const Arguments& a, i64 line) {
    if constexpr (BLOCK_ROWS == 1) return line;
    const i64 sheet = quotient(line, a.sheet_lines);
    return sheet * a.sheet_bands + u64(line - sheet * a.sheet_lines) / BLOCK_ROWS;
}

DEVICE void store_run(u8* out, i64 index, const float (&values)[RUN], int valid) {
    Chunk<RUN * sizeof(Out)> chunk{};
    // A NaN that comes from the run's one scale is in its first value too.
    float witness = values[0];
#pragma unroll
    for (int i = 1; i < RUN && HAS_NAN_LEVELS; ++i) witness += values[i];
    if (same<Out, float> || Group::present || witness != witness) {
#pragma unroll
        for (int i = 0; i < RUN; ++i)
            chunk.template put<8 * sizeof(Out)>(i, narrow<Out>(values[i]));
    } else {
#pragma unroll
        for (int i = 0; i < RUN / 2; ++i)
            chunk.word[i] = round_pair<Out>(values[2 * i], values[2 * i + 1]);
    }
    store_chunk(out + index * sizeof(Out), chunk, valid * sizeof(Out));
}

extern "C" __global__ void __launch_bounds__(THREADS) dequantize(const Arguments a) {
    const int lane = threadIdx.x % WARP;
    const float table = __uint_as_float(TABLE[threadIdx.x % larger(TABLE_SIZE, 1)]);
    const i64 first_run = (thread_index() - lane) * RUNS;
    // All the codes are asked for before any is used, to keep enough loads in flight.
    Run runs[RUNS];
    int codes[RUNS][RUN];
#pragma unroll
    for (int r = 0; r < RUNS; ++r) {
        runs[r] = locate(a, first_run + r * WARP + lane);
        load_codes(codes[r], a.planes.code, runs[r].line * a.line_codes + runs[r].first,
                   runs[r].valid);
    }
    const Run span = locate(a, first_run + lane * RUNS);
    const u64 in_line = SUB_BLOCK_ELEMS ? u64(span.first) / larger(SUB_BLOCK_ELEMS, 1) : 0;
    Factors own = {};
    if (!Group::present && span.valid)
        own = load_factors(a.planes, band_of(a, span.line) * a.line_sub_blocks + in_line);
    if constexpr (LARGE_TABLE) {
        levels[threadIdx.x % TABLE_SIZE] = table;
        __syncthreads();
    }

#pragma unroll
    for (int r = 0; r < RUNS; ++r) {
        Factors factors = factors_of_lane(own, (r * WARP + lane) / RUNS);
        float values[RUN];
#pragma unroll
        for (int i = 0; i < RUN; ++i) {
            if (Group::present && i < runs[r].valid) {
                // Core checked g_idx, but the caller can still write to the plane.
                const i64 group = load_bits<int>(a.planes.group, runs[r].first + i);
                const i64 known_group = smaller(group, a.line_sub_blocks - 1);
                factors = load_factors(a.planes, runs[r].line * a.line_sub_blocks + known_group);
            }
            values[i] = decode(codes[r][i], factors, table);
        }
        store_run(a.out, runs[r].line * a.line_elems + runs[r].first, values, runs[r].valid);
    }
}
