#version 450
// Sorts the entries of grouped_matmul's `experts` by matrix, and cuts each matrix's entries into
// tiles of TOKENS. ORDER gets the m indices of the entries, and then three words for each tile: its
// matrix, its first place among those indices, and the end of its matrix's places. The order within
// a matrix differs between runs, and changes no result.
//
// A workgroup takes one matrix and counts for itself, so none waits for another. Its tiles start
// where they would if each earlier matrix had left one tile unfilled. Some are therefore empty.
#include "types.glsl"

CONSTANT(0) uint TOKENS = 16u;
CONSTANT(1) uint GROUP_THREADS = THREADS;

#define EACH_INPUT(DO) DO(0, EXPERTS)
#define EACH_OUTPUT(DO) DO(1, ORDER)
#define ARGUMENTS uint m, experts, first_expert, own_experts
#include "memory.glsl"
#include "choices.glsl"

layout(local_size_x_id = 1) in;

// A thread loads a batch of this many entries before it waits for one.
const uint AHEAD = 8u;
// How many entries the earlier matrices have, and how many of this one's are stored so far.
shared uint earlier, count;
uint matrices[AHEAD];

uint entry_of(uint first, uint i) { return first + i * GROUP_THREADS; }

void load_matrices(uint first) {
    EACH(i, AHEAD) matrices[i] = matrix_of(load_word(EXPERTS, min(entry_of(first, i), m - 1u)));
    EACH(i, AHEAD) matrices[i] = entry_of(first, i) < m ? matrices[i] : ELSEWHERE;
}

#define EACH_BATCH [[dont_unroll]] for (uint first = own; first < m; first += AHEAD * GROUP_THREADS)

void main() {
    uint own = gl_LocalInvocationIndex, matrix = gl_WorkGroupID.x, seen = 0u;
    if (own == 0u) earlier = count = 0u;
    barrier();
    EACH_BATCH {
        load_matrices(first);
        EACH(i, AHEAD) seen += uint(matrices[i] < matrix);
    }
    atomicAdd(earlier, seen);
    barrier();
    uint start = earlier;
    EACH_BATCH {
        load_matrices(first);
        EACH(i, AHEAD) {
            if (matrices[i] == matrix)
                store_item(ORDER, 4u, start + atomicAdd(count, 1u), entry_of(first, i));
        }
    }
    barrier();
    uint end = start + count, first_tile = start / TOKENS + matrix;
    uint last_tile = (matrix < own_experts ? end : m) / TOKENS + matrix;
    for (uint tile = first_tile + own; tile <= last_tile; tile += GROUP_THREADS) {
        uvec3 words = uvec3(matrix, start + (tile - first_tile) * TOKENS, end);
        EACH(i, 3u) store_item(ORDER, 4u, m + 3u * tile + i, words[i]);
    }
}
