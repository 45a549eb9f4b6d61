// The products of attention_tiles.glsl by `dot4`. There are as many threads as a tile has keys, and
// each takes one key, and then one column of the values, for all the rows.
#include "attention_tiles.glsl"

void multiply_keys() {
    uint key = gl_LocalInvocationIndex, first = key_word(key) / 4u;
    int high[ROWS], mixed[ROWS];
    EACH(row, ROWS) high[row] = mixed[row] = 0;
    for (uint quad = 0u; quad < HEAD_ELEMS / 16u; ++quad) {
        uvec4 kh = read_quad(CACHE, first + quad),
              kl = read_quad(CACHE, first + KL_AT / 16u + quad);
        EACH(row, ROWS)
            EACH(i, 4u) {
                uint at = row * Q_PITCH + 4u * quad + i, qh = q_codes[at];
                high[row] = dot4(qh, kh[i], high[row]);
                mixed[row] = dot4(qh, kl[i], dot4(q_codes[at + ROWS * Q_PITCH], kh[i], mixed[row]));
            }
    }
    EACH(row, ROWS) sums[row * SUM_PITCH + key] = high[row] + (mixed[row] >> 8);
}

void multiply_values(uint slab) {
    uint own = gl_LocalInvocationIndex, column = slab * TILE + own;
    if (column >= HEAD_ELEMS) return;
    int high[ROWS], low[ROWS];
    EACH(row, ROWS) high[row] = 0, low[row] = 128;
    [[dont_unroll]] for (uint key = 0u; key < TILE; key += CHUNK_KEYS) {
        uvec4 v = read_quad(CACHE, value_word(key, column) / 4u);
        EACH(row, ROWS)
            EACH(i, 4u) {
                uint at = row * WEIGHT_PITCH + key / 4u + i;
                high[row] = dot4(weights[at], v[i], high[row]);
                low[row] = dot4(weights[at + ROWS * WEIGHT_PITCH], v[i], low[row]);
            }
    }
    EACH(row, ROWS) sums[row * SUM_PITCH + own] = high[row] + (low[row] >> 8);
}
