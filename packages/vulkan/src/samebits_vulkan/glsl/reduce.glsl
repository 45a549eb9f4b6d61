// The largest of the numbers of a workgroup's threads, and then the sum of others, once each.
//
// They meet by atomics, which a GPU's compiler turns into one for each subgroup. Every thread must
// call each function, in this order.
#include "wide.glsl"

// A sum is kept in three parts, each with room for the carries of 1,024 threads.
const uint PART_BITS = 22u;
shared uint group_most, group_parts[3];
shared float of_group;

void start_reducing() {
    if (gl_LocalInvocationIndex == 0u)
        group_most = group_parts[0] = group_parts[1] = group_parts[2] = 0u;
    barrier();
}

uint group_max(uint value) {
    atomicMax(group_most, value);
    barrier();
    return group_most;
}

uvec2 group_sum(uvec2 value) {
    atomicAdd(group_parts[0], value.x & low_bits(PART_BITS));
    atomicAdd(group_parts[1],
              (value.x >> PART_BITS | value.y << 32u - PART_BITS) & low_bits(PART_BITS));
    atomicAdd(group_parts[2], value.y >> 2u * PART_BITS - 32u);
    barrier();
    uvec2 ends = uvec2(group_parts[0], group_parts[2] << 2u * PART_BITS - 32u);
    return plus(ends, times(group_parts[1], 1u << PART_BITS));
}

// It spares the others the work on a result.
float from_first_thread(float value) {
    if (gl_LocalInvocationIndex == 0u) of_group = value;
    barrier();
    return of_group;
}
