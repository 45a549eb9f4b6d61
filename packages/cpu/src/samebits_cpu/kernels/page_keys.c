// spec/operations/page_keys.yaml, as one item.
#include "lengths.h"

typedef struct {
    const i32 *q_lengths, *k_lengths, *starts;
    i32 *slots, *first_pages, *q_counts, *k_counts, *offsets;
    i64 sequences, queries, keys, start, page_size;
} Paging;

KERNEL(page_keys, Paging) {
    __builtin_memset(a->slots, -1, a->keys * sizeof(i32));
    for (i64 b = 0, before = 0; b < a->sequences; ++b) {
        const i64 given =
            count_of(a->k_lengths ? a->k_lengths[b] : MIN(a->keys, ATTENTION_MAX_KEYS + 1));
        const i64 count = before + given <= a->keys ? given : 0;
        const i64 offset = (u64)(a->start + (a->starts ? a->starts[b] : 0)) % ATTENTION_TILE_KEYS;
        const i64 page = before / a->page_size + 2 * b - offset / a->page_size;
        a->q_counts[b] =
            count_of(a->q_lengths ? a->q_lengths[b] : MIN(a->queries, ATTENTION_MAX_KEYS + 1));
        a->k_counts[b] = count, a->offsets[b] = offset, a->first_pages[b] = page;
        ROLLED for (i64 i = 0; i < count; ++i) {
            a->slots[before + i] = page * a->page_size + offset + i;
        }
        before += given;
    }
}
