// Where the slices of K meet. S is an integer, so they add to it by atomics, in any order.

shared uint totals[TOKENS * ROWS];

// A barrier must follow.
void start_totals() {
    for (uint own = gl_LocalInvocationIndex; own < TOKENS * ROWS; own += GROUP_THREADS) {
        uint token = out_row(own / ROWS), row = min(first_row + own % ROWS, n - 1u);
        totals[own] = 0u;
        if (k_tiles == 0u) totals[own] = load_word(SUMS, token * out_pitch + row);
    }
}

void add_to_total(uint token, uint row, uint sum) { atomicAdd(totals[token * ROWS + row], sum); }

// Every thread must call it.
void store_totals() {
    barrier();
    [[dont_unroll]] for (uint at = 4u * gl_LocalInvocationIndex; at < TOKENS * ROWS;
                         at += 4u * GROUP_THREADS) {
        store_results(at / ROWS, at % ROWS,
                      uvec4(totals[at], totals[at + 1u], totals[at + 2u], totals[at + 3u]));
    }
}
