#version 450
// attention.sequences, as four words for each: its first query, its start, that query's position,
// and one unused. Two more follow the last: the rows of q in no sequence, and where those end.
#include "types.glsl"

#define EACH_INPUT(DO) DO(0, Q_LENGTHS) DO(1, K_LENGTHS) DO(2, STARTS)
#define EACH_OUTPUT(DO) DO(3, SEQUENCES)
#define ARGUMENTS uint sequences, has_starts
#include "lengths.glsl"

void store_sequence(uint b, uint first_query, uint start, uint position) {
    write_aligned(SEQUENCES, address_of(SEQUENCES, 16u * b), 16u,
                  uvec4(first_query, start, position, 0u));
}

void main() {
    uint own = 0u;
    EACH_OWN(b, sequences) own += counted(load_word(Q_LENGTHS, b));
    uvec2 total;
    uint before = sum_before(widen(own), total).x;
    EACH_OWN(b, sequences) {
        uint queries = counted(load_word(Q_LENGTHS, b)), keys = counted(load_word(K_LENGTHS, b));
        uint start = has_starts != 0u ? counted(load_word(STARTS, b)) : 0u;
        store_sequence(b, before, start, start + keys - queries);
        before += queries;
    }
    uint extra = gl_LocalInvocationIndex;
    if (extra < 2u) store_sequence(sequences + extra, extra == 0u ? total.x : ~0u, 0u, 0u);
}
