#version 450
// page_keys.slots, from what page_keys.comp has stored. A thread takes one key.
#include "types.glsl"

#define EACH_INPUT(DO) DO(0, FIRST_PAGES) DO(1, K_COUNTS) DO(2, OFFSETS) DO(3, FIRST_KEYS)
#define EACH_OUTPUT(DO) DO(4, SLOTS)
#define ARGUMENTS uint sequences, first_key, keys, page_size
#include "memory.glsl"

layout(local_size_x = THREADS) in;

void main() {
    if (gl_GlobalInvocationID.x >= keys) return;
    uint key = first_key + gl_GlobalInvocationID.x, slot = ~0u;
    if (sequences > 0u) {
        // The last sequence that starts at or before the key.
        uint b = 0u;
        for (uint step = 1u << findMSB(sequences); step > 0u; step /= 2u)
            if (b + step < sequences && load_word(FIRST_KEYS, b + step) <= key) b += step;
        uint i = key - load_word(FIRST_KEYS, b);
        if (i < load_word(K_COUNTS, b))
            slot = load_word(FIRST_PAGES, b) * page_size + load_word(OFFSETS, b) + i;
    }
    store_item(SLOTS, 4u, gl_GlobalInvocationID.x, slot);
}
