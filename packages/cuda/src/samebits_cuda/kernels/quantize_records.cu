// quantize, for ggml's searches, whose blocks are one record each.
//
// A thread takes one sub-block. Fields share bytes and records are badly aligned, so the thread
// block collects its values in shared memory, packs them there piece by piece, and stores wide.
#include "runs.cuh"
#include "searches.cuh"

struct Arguments {
    Matrix x;
    u8* records;
    i64 line_blocks;
};

static_assert(RUN == SUB_BLOCK_ELEMS && ROWS == 1);
constexpr int SUB_BLOCKS = BLOCK_ELEMS / RUN, BLOCKS = THREADS / SUB_BLOCKS;
constexpr int BYTES = BLOCKS * Code::record_bytes;

// The padding spreads the threads' codes over all banks.
__shared__ Chunk<4> codes[THREADS][RUN / 4 + 1];
__shared__ u8 sub_scales[THREADS], sub_minimums[THREADS];
__shared__ u32 scales[BLOCKS], minimums[BLOCKS];
__shared__ Chunk<16> packed[ceil_div(BYTES, 16)];

// `value` gives the bits of a value by its index in the thread block. No two bytes of a piece are
// the same, so only pieces need a barrier between them.
template <class F, class Value> DEVICE void pack(Value value) {
    F::each_piece([&](auto piece) {
        using P = decltype(piece);
        constexpr int SLOTS = P::count / P::lanes;
        __syncthreads();
        for (u32 own = threadIdx.x; own < BLOCKS * SLOTS; own += THREADS) {
            const u32 record = own / SLOTS, slot = own % SLOTS;
            const u32 first = slot / P::run * P::lanes * P::run + slot % P::run;
            u32 bits = 0;
#pragma unroll
            for (int lane = 0; lane < P::lanes; ++lane) {
                const u32 index = record * F::record_values + P::first + first + lane * P::run;
                bits |= (value(index) >> P::shift & P::mask) << P::bit_of(lane * P::run);
            }
            u8* to = (u8*)packed + record * F::record_bytes + P::byte_of(first);
            for (int b = 0; b < P::width; ++b) to[b] |= bits >> 8 * b;
        }
    });
}

// The values of all the block's threads, in order.
DEVICE void share(float (&values)[SUB_BLOCKS], float own) {
    const int first = threadIdx.x % WARP / SUB_BLOCKS * SUB_BLOCKS;
#pragma unroll
    for (int s = 0; s < SUB_BLOCKS; ++s) values[s] = __shfl_sync(ALL_LANES, own, first + s);
}

// A block's factor before it is rounded to its field, and this sub-block's multiple of it.
struct Levels {
    float factor, multiple;
};

DEVICE Levels by_peak(float own) {
    float all[SUB_BLOCKS];
    share(all, own);
    const float peak = peak_of<SUB_BLOCKS>(all), multiplier = LOWEST_SUB_SCALE / peak;
    if (peak == 0.0f) return {};
    return {1.0f / multiplier, rounded(multiplier * own, LOWEST_SUB_SCALE, HIGHEST_SUB_SCALE)};
}

DEVICE Levels by_maximum(float own) {
    const float most = reduce<SUB_BLOCKS>(own, [](float a, float b) { return fmaxf(a, b); });
    if (!(most > 0.0f)) return {};
    return {most / HIGHEST_SUB_SCALE,
            rounded(HIGHEST_SUB_SCALE / most * own, 0.0f, HIGHEST_SUB_SCALE)};
}

// Gives the codes, and the scales with their stored multiples.
DEVICE void by_steps(SubBlock& code, Levels& scale, Levels& minimum, const SubBlock& x,
                     float peak) {
    Fit fit = {};
    if constexpr (FAMILY == Family::range_search) {
        fit = range_search(x);
        scale = by_maximum(fit.scale), minimum = by_maximum(-fit.low);
    } else {
        if (peak != 0.0f && FAMILY == Family::peak_search) fit = peak_search(x, peak);
        if (peak != 0.0f && FAMILY == Family::code_search) fit.scale = code_search(code, x, peak);
        scale = by_peak(fit.scale);
    }
    const float step = round_to<Scale::Value>(scale.factor) * scale.multiple;
    const float shift = round_to<Scale::Value>(minimum.factor) * minimum.multiple;
    EACH_ELEMENT {
        const float level =
            step != 0.0f ? rounded((x[i] + shift) / step, LOWEST_LEVEL, HIGHEST_LEVEL)
            : FAMILY == Family::code_search ? code[i]
                                            : level_of(x[i], fit.inverse, fit.origin);
        code[i] = peak == 0.0f ? 0.0f : level + OFFSET;
    }
    if (SUB_SCALE_OFFSET && scale.factor != 0.0f) scale.multiple += SUB_SCALE_OFFSET;
}

DEVICE float reciprocal_or_zero(float value) { return value == 0.0f ? 0.0f : 1.0f / value; }

DEVICE void by_table(SubBlock& code, Levels& scale, const SubBlock& x, float peak) {
    __shared__ Nearest nearest;
    nearest.fill();
    float step = scale.factor = peak == 0.0f ? 0.0f : table_search(x, peak, nearest);
    if constexpr (SubScale::present) {
        float all[SUB_BLOCKS];
        share(all, step);
        scale.factor = peak_of<SUB_BLOCKS>(all) / LOWEST_SUB_SCALE;
        const float multiple =
            rounded(reciprocal_or_zero(scale.factor) * step, LOWEST_SUB_SCALE, HIGHEST_SUB_SCALE);
        step = scale.factor * multiple, scale.multiple = multiple + SUB_SCALE_OFFSET;
    }
    const float inverse = reciprocal_or_zero(step);
    EACH_ELEMENT code[i] = nearest.codes[Nearest::index(inverse * x[i])];
}

extern "C" __global__ void __launch_bounds__(THREADS) quantize_records(const Arguments a) {
    const i64 line_runs = a.line_blocks * SUB_BLOCKS, line = quotient(thread_index(), line_runs);
    SubBlock x;
    load_run(x, a.x, line, (thread_index() - line * line_runs) * RUN, a.x.lines);
    for (u32 i = threadIdx.x; i < ceil_div(BYTES, 16); i += THREADS) packed[i] = {};

    const float amax = reduce_amax<SUB_BLOCKS>(largest_magnitude(x));
    Levels scale = {}, minimum = {};
    SubBlock code = {};
    bool finite = amax <= SEARCH_CEILING;
    EACH_ELEMENT x[i] = finite ? floored(x[i], ELEMENT_FLOOR) : 0.0f;
    const float peak = peak_of<RUN>(x);
    if constexpr (FAMILY == Family::table_search)
        by_table(code, scale, x, peak);
    else
        by_steps(code, scale, minimum, x, peak);

    static_assert(!Minimum::present || same<Minimum::Value, Scale::Value>);
    finite = finite && is_finite(round_to<Scale::Value>(scale.factor)) &&
             is_finite(round_to<Scale::Value>(minimum.factor));
    Chunk<RUN> bytes{};
    EACH_ELEMENT bytes.put<8>(i, finite ? int(code[i]) : 0);
#pragma unroll
    for (int i = 0; i < RUN / 4; ++i) codes[threadIdx.x][i] = {bytes.word[i]};
    sub_scales[threadIdx.x] = finite ? int(scale.multiple) : 0;
    sub_minimums[threadIdx.x] = finite ? int(minimum.multiple) : 0;
    if (threadIdx.x % SUB_BLOCKS == 0) {
        const u32 block = threadIdx.x / SUB_BLOCKS, nan = NAN_BITS<Scale::Value>;
        scales[block] = finite ? downcast<Scale::Value>(scale.factor) : nan;
        minimums[block] = finite ? downcast<Scale::Value>(minimum.factor) : nan;
    }

    pack<Code>([](u32 i) -> u32 { return ((const u8*)codes[i / RUN])[i % RUN]; });
    pack<Scale>([](u32 i) { return scales[i]; });
    pack<Minimum>([](u32 i) { return minimums[i]; });
    pack<SubScale>([](u32 i) -> u32 { return sub_scales[i]; });
    pack<SubMinimum>([](u32 i) -> u32 { return sub_minimums[i]; });
    store_staged<BYTES>(a.records, packed, a.x.lines * a.line_blocks * Code::record_bytes);
}
