// log_softmax. A thread block takes one row.
#include "logits.cuh"

struct Arguments {
    const u8* x;
    u8* out;
    i64 size;
};

extern "C" __global__ void __launch_bounds__(THREADS) log_softmax(const Arguments a) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    const Logits logits = {a.x + blockIdx.x * a.size * sizeof(X), int(a.size)};
    const float top = logits.top();
    u64 total = 0;
    logits.each_run([&](const float (&run)[RUN], int) {
        // In two halves of 20 bits, since converting to 64 bits is slow. The first rounding is
        // exact to undo.
        constexpr float HALF = 0x1p20f;
        static_assert(HALF * HALF == LOG_SOFTMAX_UNIT);
        int highs = 0, lows = 0;
#pragma unroll
        for (int i = 0; i < RUN; ++i) {
            const float z = fmaxf((run[i] - top) * LOG2_E, LOG_SOFTMAX_LEAST_POWER),
                        p = exact_exp2(z);
            const float high = p + ROUNDER / HALF,
                        low = (p - (high - ROUNDER / HALF)) + ROUNDER / LOG_SOFTMAX_UNIT;
            highs += __float_as_int(high) - __float_as_int(ROUNDER / HALF);
            lows += __float_as_int(low) - __float_as_int(ROUNDER / LOG_SOFTMAX_UNIT);
        }
        total += (i64(highs) << 20) + lows;
    });
    const float sum = float(block_sum(total)) / LOG_SOFTMAX_UNIT;
    const float log_sum = is_finite(top) ? exact_log(sum) : __uint_as_float(NAN_F32);
    logits.each_run([&](float (&run)[RUN], int first) {
#pragma unroll
        for (int i = 0; i < RUN; ++i)
            run[i] = floored((flush(run[i]) - top) - log_sum, SMALLEST_NORMAL);
        store_run<float>(a.out + (blockIdx.x * a.size + first) * 4, run, logits.size - first);
    });
}
