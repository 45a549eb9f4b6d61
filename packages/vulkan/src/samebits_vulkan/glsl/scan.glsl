// Running sums over a workgroup of GROUP_THREADS threads.

shared uvec2 running_sums[GROUP_THREADS];

// The sum of the values of all earlier threads. Every thread must call it.
uvec2 sum_before(uvec2 value, out uvec2 total) {
    uint own = gl_LocalInvocationIndex;
    uvec2 sum = value;
    [[dont_unroll]] for (uint step = 1u; step <= GROUP_THREADS; step *= 2u) {
        barrier();
        running_sums[own] = sum;
        barrier();
        if (own >= step) sum = plus(sum, running_sums[own - step]);
    }
    total = running_sums[GROUP_THREADS - 1u];
    return minus(sum, value);
}
