#version 450
// linear. A thread has four of a result's partial sums, for TOKENS tokens and one row of the
// weight.
#include "types.glsl"

CONSTANT(0) uint X_DTYPE = FLOAT32;
CONSTANT(1) uint WEIGHT_DTYPE = FLOAT32;
CONSTANT(2) uint TOKENS = 1u;

#define EACH_INPUT(DO) DO(0, X) DO(1, WEIGHT)
#define EACH_OUTPUT(DO) DO(2, OUT)
#define ARGUMENTS uint m, n, k, out_pitch
#include "memory.glsl"
#include "floats.glsl"
#include "vectors.glsl"

layout(local_size_x = THREADS) in;

const uint ROW_THREADS = LINEAR_LANES / 4u, ROWS = THREADS / ROW_THREADS;
shared vec4 partial_sums[TOKENS][THREADS];

vec4 load_factors(uint slot, uint dtype, uint row, uint rows, uint column) {
    uint valid = row < rows ? valid_items(column, k, 4u) : 0u;
    return floored(load_floats(slot, dtype, row * k + column, valid), LINEAR_FACTOR_FLOOR);
}

// linear.order: the second half is added to the first until one sum is left.
float total_of(uint token, uint first_thread) {
    vec4 sums[ROW_THREADS];
    EACH(i, ROW_THREADS) sums[i] = partial_sums[token][first_thread + i];
    UNROLL for (uint count = ROW_THREADS / 2u; count > 0u; count /= 2u)
        EACH(i, ROW_THREADS / 2u)
            if (i < count) sums[i] += sums[i + count];
    return (sums[0].x + sums[0].z) + (sums[0].y + sums[0].w);
}

void main() {
    uint own = gl_LocalInvocationIndex, lane = own % ROW_THREADS, row_groups = CEIL_DIV(n, ROWS);
    uint row = gl_WorkGroupID.x % row_groups * ROWS + own / ROW_THREADS;
    uint first_token = gl_WorkGroupID.x / row_groups * TOKENS;
    vec4 sums[TOKENS];
    EACH(t, TOKENS) sums[t] = vec4(0.0);
    for (uint column = 4u * lane; column < k && row < n; column += LINEAR_LANES) {
        vec4 w = load_factors(WEIGHT, WEIGHT_DTYPE, row, n, column);
        EACH(t, TOKENS) sums[t] += load_factors(X, X_DTYPE, first_token + t, m, column) * w;
    }
    EACH(t, TOKENS) partial_sums[t][own] = sums[t];
    barrier();
    // A row's threads now take a token each.
    if (lane < TOKENS && first_token + lane < m && row < n)
        store_item(OUT, ITEM_BYTES(X_DTYPE), (first_token + lane) * out_pitch + row,
                   downcast(X_DTYPE, total_of(lane, own - lane)));
}
