// quantize, for the families whose step comes from a block's extremes: peak and min_max.
//
// A thread takes one block, and builds its record in registers. Records are badly aligned, so the
// thread block collects them in shared memory, and stores them wide.
#include "runs.cuh"
#include "searches.cuh"

struct Arguments {
    Matrix x;
    u8* records;
    i64 line_blocks;
};

constexpr int BYTES = THREADS * Code::record_bytes;
static_assert(RUN == BLOCK_ELEMS && ROWS == 1);

// Before they are rounded to their fields. A block with a NaN has a NaN step.
struct Factors {
    float step, inverse, minimum;
};

// quantize.peak.
DEVICE Factors by_peak(const SubBlock& x) {
    float low = 0.0f, high = 0.0f;
    EACH_ELEMENT low = fminf(low, x[i]), high = larger_or_nan(high, x[i]);
    float peak = -low > high ? low : high;
    // Only if both signs have the largest magnitude does the order matter.
    if (-low == high) peak = peak_of<RUN>(x);

    const bool is_zero = fabsf(peak) < BLOCK_FLOOR;
    const float step = is_zero ? -0.0f : peak / -float(OFFSET);
    return {step, is_zero ? 0.0f : 1.0f / step};
}

// quantize.min_max. Takes the minimum from each element.
DEVICE Factors by_min_max(SubBlock& x) {
    // Beside a small minimum, a subnormal could tip a code. No f16 is one, once it is widened.
    if constexpr (!same<X, F16>) EACH_ELEMENT x[i] = flush(x[i]);
    float low = x[0], high = x[0];
    // fminf would prefer -0 to an earlier +0.
    EACH_ELEMENT
        low = x[i] < low ? x[i] : low, high = larger_or_nan(high, x[i]);
    EACH_ELEMENT x[i] -= low;
    const bool is_flat = high - low < BLOCK_FLOOR || larger_or_nan(high, -low) < BLOCK_FLOOR;
    const float step = is_flat ? 0.0f : (high - low) / LARGEST_CODE;
    return {step, is_flat ? 0.0f : 1.0f / step, low};
}

extern "C" __global__ void __launch_bounds__(THREADS) quantize_extremes(const Arguments a) {
    const i64 line = ONE_LINE ? 0 : quotient(thread_index(), a.line_blocks);
    SubBlock x;
    load_run(x, a.x, line, (thread_index() - line * a.line_blocks) * RUN, a.x.lines);
    const auto [step, inverse, minimum] = FAMILY == Family::peak ? by_peak(x) : by_min_max(x);
    const bool finite = is_finite(round_to<Scale::Value>(step)) &&
                        (!Minimum::present || is_finite(round_to<Minimum::Value>(minimum)));
    // Adding 2^23 toward zero truncates, and leaves the integer in the low bits.
    int levels[RUN];
    EACH_ELEMENT
        levels[i] = __float_as_int(
            __fadd_rz(fminf(x[i] * inverse + (OFFSET + 0.5f), LARGEST_CODE), 0x1p23f));
    Chunk<RUN> codes = as_bytes(levels);
    for (u32& word : codes.word) word = finite ? word : 0;

    __shared__ Chunk<16> records[ceil_div(BYTES, 16)];
    u8* record = (u8*)records + threadIdx.x * Code::record_bytes;
    store_field<Scale>(record, 0, finite ? downcast<Scale::Value>(step) : NAN_BITS<Scale::Value>);
    if constexpr (Minimum::present)
        store_field<Minimum>(record, 0,
                             finite ? downcast<Minimum::Value>(minimum) : NAN_BITS<Minimum::Value>);
    Code::each_piece([&](auto piece) {
        using P = decltype(piece);
        static_assert(P::count == RUN && P::bits * P::lanes == 8, "no other piece has its bytes");
        store_chunk<RUN / P::lanes, STEP_OF<Code, P>, true>(record + P::byte, pack_piece<P>(codes),
                                                            RUN / P::lanes);
    });
    store_staged<BYTES>(a.records, records, a.x.lines * a.line_blocks * Code::record_bytes);
}
