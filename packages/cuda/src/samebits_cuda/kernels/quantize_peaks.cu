// quantize, for the family peak (quantize.peak).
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

extern "C" __global__ void __launch_bounds__(THREADS) quantize_peaks(const Arguments a) {
    const i64 line = ONE_LINE ? 0 : quotient(thread_index(), a.line_blocks);
    float x[RUN], low = 0.0f, high = 0.0f;
    load_run(x, a.x, line, (thread_index() - line * a.line_blocks) * RUN, a.x.lines);
    EACH_ELEMENT low = fminf(low, x[i]), high = larger_or_nan(high, x[i]);
    float peak = -low > high ? low : high;
    // Only if both signs have the largest magnitude does the order matter.
    if (-low == high) peak = peak_of<RUN>(x);

    const bool is_zero = fabsf(peak) < BLOCK_FLOOR;
    const float step = is_zero ? -0.0f : peak / -float(OFFSET),
                inverse = is_zero ? 0.0f : 1.0f / step;
    const bool finite = is_finite(round_to<Scale::Value>(step));
    // Adding 2^23 toward zero truncates, and leaves the integer in the low bits.
    int levels[RUN];
    EACH_ELEMENT
        levels[i] = __float_as_int(
            __fadd_rz(fminf(x[i] * inverse + (OFFSET + 0.5f), LARGEST_CODE), 0x1p23f));
    Chunk<RUN> codes = as_bytes(levels);
    for (u32& word : codes.word) word = finite ? word : 0;

    __shared__ Chunk<16> records[ceil_div(BYTES, 16)];
    u8* record = (u8*)records + threadIdx.x * Code::record_bytes;
    store_field<Scale>(record, 0, finite ? narrow<Scale::Value>(step) : NAN_BITS<Scale::Value>);
    Code::each_piece([&](auto piece) {
        using P = decltype(piece);
        static_assert(P::count == RUN && P::bits * P::lanes == 8, "no other piece has its bytes");
        store_chunk<RUN / P::lanes, STEP_OF<Code, P>, true>(record + P::byte, pack_piece<P>(codes),
                                                            RUN / P::lanes);
    });
    store_staged<BYTES>(a.records, records, a.x.lines * a.line_blocks * Code::record_bytes);
}
