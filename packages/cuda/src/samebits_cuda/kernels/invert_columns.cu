// unprepare: where each stored column went, from the order that g_idx gave them.
#include "memory.cuh"

struct Arguments {
    const int* columns;
    int* positions;
    i64 k;
};

extern "C" __global__ void __launch_bounds__(THREADS) invert_columns(const Arguments a) {
    if (thread_index() < a.k) a.positions[a.columns[thread_index()]] = int(thread_index());
}
