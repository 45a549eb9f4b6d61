// Where the slices of K meet. S is an integer, so they may add to it in any order.

shared uint totals[TOKENS * ROWS];

// Every thread must call it.
void store_totals() {
    barrier();
    [[dont_unroll]] for (uint at = 4u * gl_LocalInvocationIndex; at < TOKENS * ROWS;
                         at += 4u * GROUP_THREADS) {
        store_results(at / ROWS, at % ROWS,
                      uvec4(totals[at], totals[at + 1u], totals[at + 2u], totals[at + 3u]));
    }
}
