// The lengths of a call's sequences. One workgroup takes them all, and a thread a few neighbours.
#include "memory.glsl"

const uint GROUP_THREADS = THREADS;
#include "scan.glsl"

layout(local_size_x = THREADS) in;

#define EACH_OWN(b, count)                                                         \
    for (uint each = CEIL_DIV(count, THREADS), b = gl_LocalInvocationIndex * each, \
              end = min(b + each, count);                                          \
         b < end; ++b)

// One outside 0 to max_keys counts as 0.
uint counted(uint length) { return length <= ATTENTION_MAX_KEYS ? length : 0u; }
