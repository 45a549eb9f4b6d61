// center, second part: the offset of quantize.nested_offset, and each scale less it.
#include "floats.cuh"
#include "memory.cuh"

struct Arguments {
    const float *scales, *sum;
    const i64* kept;
    float *centered, *offset;
    i64 count;
};

extern "C" __global__ void __launch_bounds__(THREADS) center_scales(const Arguments a) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    const float mean = *a.sum / float(*a.kept);
    const float offset = is_finite(mean) && mean >= BLOCK_FLOOR ? mean : 0.0f;
    if (thread_index() == 0) *a.offset = offset;
    if (thread_index() < a.count) a.centered[thread_index()] = a.scales[thread_index()] - offset;
}
