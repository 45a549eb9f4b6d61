#version 450
// page_keys, but for the slots. FIRST_KEYS gets the keys before each sequence, for page_slots.comp.
#include "types.glsl"

#define EACH_INPUT(DO) DO(0, Q_LENGTHS) DO(1, K_LENGTHS) DO(2, STARTS)
#define EACH_OUTPUT(DO) \
    DO(3, FIRST_PAGES) DO(4, Q_COUNTS) DO(5, K_COUNTS) DO(6, OFFSETS) DO(7, FIRST_KEYS)
#define ARGUMENTS uint sequences, queries, keys, start, page_size, has_lengths, has_starts
#include "memory.glsl"
#include "lengths.glsl"

const uint GROUP_THREADS = THREADS;
#include "wide.glsl"
#include "scan.glsl"

layout(local_size_x = THREADS) in;

// One workgroup takes all sequences, and a thread a few neighbours.
#define EACH_OWN(b, count)                                                         \
    for (uint each = CEIL_DIV(count, THREADS), b = gl_LocalInvocationIndex * each, \
              end = min(b + each, count);                                          \
         b < end; ++b)

uint keys_of(uint b) { return counted(has_lengths != 0u ? load_word(K_LENGTHS, b) : keys); }

void main() {
    uint own = 0u;
    EACH_OWN(b, sequences) own += keys_of(b);
    uvec2 total;
    uint before = sum_before(widen(own), total).x;
    EACH_OWN(b, sequences) {
        uint count = keys_of(b);
        uint offset =
            (start + (has_starts != 0u ? load_word(STARTS, b) : 0u)) % ATTENTION_TILE_KEYS;
        store_item(FIRST_PAGES, 4u, b, before / page_size + 2u * b - offset / page_size);
        store_item(Q_COUNTS, 4u, b, counted(has_lengths != 0u ? load_word(Q_LENGTHS, b) : queries));
        store_item(K_COUNTS, 4u, b, before + count <= keys ? count : 0u);
        store_item(OFFSETS, 4u, b, offset);
        store_item(FIRST_KEYS, 4u, b, before);
        before += count;
    }
}
