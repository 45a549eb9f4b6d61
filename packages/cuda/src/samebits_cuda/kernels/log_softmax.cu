// log_softmax. A thread block or a cluster takes one row.
//
// Nothing needs flushing. Where a subnormal could change a difference, two logits are so near the
// top that the logarithm swamps it, and the top's own difference is +0.
#include "logits.cuh"

struct Arguments {
    const u8* x;
    Chunk<4>* out;
    i64 size;
};

extern "C" __global__ void CLUSTERED __launch_bounds__(THREADS) log_softmax(const Arguments a) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    const Logits logits(a.x, a.size);
    const float top = logits.top();
    // In two halves of 20 bits, since converting to 64 bits is slow. The first rounding is exact to
    // undo. A thread has at most 1024 logits, so neither sum overflows.
    constexpr float HALF = 0x1p20f, HIGH = ROUNDER / HALF, LOW = ROUNDER / LOG_SOFTMAX_UNIT;
    static_assert(HALF * HALF == LOG_SOFTMAX_UNIT);
    u32 highs = 0;
    int lows = 0;
    logits.each_run([&](const float (&run)[RUN], int) {
#pragma unroll
        for (int i = 0; i < RUN; ++i) {
            const float p = exact_exp2(fmaxf((run[i] - top) * LOG2_E, LOG_SOFTMAX_LEAST_POWER));
            const float high = p + HIGH, low = (p - (high - HIGH)) + LOW;
            highs += __float_as_uint(high) - __float_as_uint(HIGH);
            lows += __float_as_uint(low) - __float_as_uint(LOW);
        }
    });
    const u64 total = reduce_row((u64(highs) << 20) + lows, Plus{});
    const float log_sum = exact_log(float(total) / LOG_SOFTMAX_UNIT);
    logits.each_run([&](const float (&run)[RUN], int first) {
        Chunk<4 * RUN> y;
#pragma unroll
        for (int i = 0; i < RUN; ++i)
            y.word[i] = is_finite(top) ? __float_as_uint((run[i] - top) - log_sum) : NAN_F32;
        store_chunk((u8*)(a.out + own_row() * a.size + first), y, 4 * (logits.size - first));
    });
}
