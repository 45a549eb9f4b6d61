// page_keys. A thread block takes one sequence, and one more takes the keys past the last.
#include "memory.cuh"
#include "reduce.cuh"

struct Arguments {
    const int *q_lengths, *k_lengths, *starts;  // Both lengths are there, or neither.
    int *slots, *first_pages, *q_counts, *k_counts, *offsets;
    i64 sequences, queries, keys, start, page_size;
};

DEVICE int count_of(const int* lengths, u32 sequence, i64 otherwise) {
    const i64 length = lengths ? lengths[sequence] : otherwise;
    return length >= 0 && length <= PAGED_ATTENTION_MAX_KEYS ? length : 0;
}

extern "C" __global__ void __launch_bounds__(THREADS) page_keys(const Arguments a) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    const u32 own = blockIdx.x, size = a.page_size;
    int before = 0, length = a.keys, first_slot = -1;
    for (u32 other = threadIdx.x; other < own; other += THREADS)
        before += count_of(a.k_lengths, other, a.keys);
    before = reduce<THREADS>(before, Plus{});
    if (own < a.sequences) {
        length = count_of(a.k_lengths, own, a.keys);
        const u32 offset =
            u32(a.start + (a.starts ? a.starts[own] : 0)) % PAGED_ATTENTION_TILE_KEYS;
        const int first_page = before / size + 2 * own - offset / size;
        if (before + length <= a.keys) first_slot = first_page * size + offset;
        if (threadIdx.x == 0) {
            a.first_pages[own] = first_page, a.offsets[own] = offset;
            a.q_counts[own] = count_of(a.q_lengths, own, a.queries);
            a.k_counts[own] = first_slot < 0 ? 0 : length;
        }
    }
    for (int i = threadIdx.x; i < length && before + i < a.keys; i += THREADS)
        a.slots[before + i] = first_slot < 0 ? -1 : first_slot + i;
}
