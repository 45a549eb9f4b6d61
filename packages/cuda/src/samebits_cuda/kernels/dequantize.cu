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
    i64 lines, line_elems, line_sub_blocks, line_codes, matrix_rows, matrix_scale_rows, row_elems;
};

constexpr int SPAN = RUN * RUNS;
static_assert(SUB_BLOCK_ELEMS % SPAN == 0 && WARP % RUNS == 0 && TABLE_SIZE <= THREADS);

// A warp holds a small table in its lanes.
constexpr bool LARGE_TABLE = TABLE_SIZE > WARP;
__shared__ float levels[LARGE_TABLE ? TABLE_SIZE : 1];

struct Factors {
    float scale, minimum;
    float origin;  // ROUNDER plus the code of level 0.
};

template <class F> DEVICE u32 stored_bits(const u8* plane, u64 sub_block) {
    if constexpr (!F::present) return 0;
    return load_field<F>(
        plane, F::elems ? sub_block / (F::elems / larger(SUB_BLOCK_ELEMS, 1)) : sub_block);
}

// The scale or the minimum of a sub-block: the block's, times the sub-block's if any.
template <class F, class Sub, int SUB_OFFSET>
DEVICE float two_levels(const u8* plane, const u8* sub_plane, u64 sub_block) {
    const float factor = read_scale<F>(stored_bits<F>(plane, sub_block));
    if constexpr (!Sub::present) return factor;
    const float multiple = upcast<typename Sub::Value>(stored_bits<Sub>(sub_plane, sub_block));
    return factor * (SUB_OFFSET ? multiple - SUB_OFFSET : multiple);
}

DEVICE Factors load_factors(const Buffers& p, i64 line, u64 sub_block) {
    if constexpr (E4M3_SCALES)
        return {scale_under_row(p, stored_bits<Scale>(p.scale, sub_block), line)};
    if constexpr (NestedScale::present)
        return {nested_scale(p, stored_bits<Scale>(p.scale, sub_block), sub_block)};
    return {two_levels<Scale, SubScale, SUB_SCALE_OFFSET>(p.scale, p.sub_scale, sub_block),
            two_levels<Minimum, SubMinimum, 0>(p.minimum, p.sub_minimum, sub_block),
            __uint_as_float(ROUNDER_BITS +
                            (stored_bits<ZeroPoint>(p.zero_point, sub_block) & LARGEST_CODE))};
}

DEVICE Factors factors_of_lane(const Factors& own, int lane) {
    return {__shfl_sync(ALL_LANES, own.scale, lane),
            Minimum::present ? __shfl_sync(ALL_LANES, own.minimum, lane) : 0.0f,
            ZeroPoint::present ? __shfl_sync(ALL_LANES, own.origin, lane) : 0.0f};
}

// `table` is this lane's entry of the format's table. Every lane of the warp must call this.
DEVICE float decode(const Chunk<RUN>& codes, int i, const Factors& f, float table) {
    // Under the rounder's bits, a byte is a float already. A signed code is first raised by 128.
    constexpr u32 RAISED = same<Code::Value, i8> ? 0x80 : 0;
    const u32 bits =
        pick_bytes(codes.word[i / 4] ^ RAISED * 0x01010101, ROUNDER_BITS, 0x7650 + i % 4);
    const float level =
        LARGE_TABLE ? levels[codes.get<8>(i)]
        : TABLE_SIZE
            ? __shfl_sync(ALL_LANES, table, codes.word[i / 4] >> i % 4 * 8)
            : __uint_as_float(bits) - (ZeroPoint::present ? f.origin : ROUNDER + OFFSET + RAISED);
    const float value =
        HAS_DIVISOR ? (level * (f.scale * DIVISOR_BEFORE)) * DIVISOR_AFTER : level * f.scale;
    if constexpr (!Minimum::present) return value;
    return ADDS_MINIMUM ? value + f.minimum : value - f.minimum;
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

DEVICE u64 sub_block_of(const Arguments& a, const Run& span) {
    if constexpr (SUB_BLOCK_ELEMS == 0) return span.line * a.line_sub_blocks;
    constexpr int ELEMS = larger(SUB_BLOCK_ELEMS, 1);
    if constexpr (BLOCK_ROWS == 1) return span.line * a.line_sub_blocks + u64(span.first) / ELEMS;
    // The rows of a 2-D block share their scales. One line may be all the rows, end to end.
    const i64 row = ONE_LINE ? quotient(span.first, a.row_elems) : span.line;
    const i64 matrix = quotient(row, a.matrix_rows),
              column = span.first - ONE_LINE * row * a.row_elems;
    const i64 scale_row =
        matrix * a.matrix_scale_rows + u64(row - matrix * a.matrix_rows) / BLOCK_ROWS;
    return scale_row * a.line_sub_blocks + u64(column) / ELEMS;
}

DEVICE void store_run(u8* out, i64 index, const float (&values)[RUN], int valid) {
    // A NaN that comes from the run's one scale is in its first value too.
    const auto chunk = downcast_all < Out, Group::present || HAS_NAN_LEVELS ? RUN : 1 > (values);
    store_chunk(out + index * sizeof(Out), chunk, valid * sizeof(Out));
}

extern "C" __global__ void __launch_bounds__(THREADS) dequantize(const Arguments a) {
    const int lane = threadIdx.x % WARP;
    const float table = __uint_as_float(TABLE[threadIdx.x % larger(TABLE_SIZE, 1)]);
    const i64 first_run = (thread_index() - lane) * RUNS;
    // All the codes are asked for before any is used, to keep enough loads in flight.
    Run runs[RUNS];
    Chunk<RUN> codes[RUNS];
#pragma unroll
    for (int r = 0; r < RUNS; ++r) {
        runs[r] = locate(a, first_run + r * WARP + lane);
        codes[r] = load_codes<RUN>(a.planes.code, runs[r].line * a.line_codes + runs[r].first,
                                   runs[r].valid);
    }
    const Run span = locate(a, first_run + lane * RUNS);
    Factors own = {};
    if (!Group::present && span.valid)
        own = load_factors(a.planes, span.line, sub_block_of(a, span));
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
                factors = load_factors(a.planes, runs[r].line,
                                       runs[r].line * a.line_sub_blocks + known_group);
            }
            values[i] = decode(codes[r], i, factors, table);
        }
        store_run(a.out, runs[r].line * a.line_elems + runs[r].first, values, runs[r].valid);
    }
}
