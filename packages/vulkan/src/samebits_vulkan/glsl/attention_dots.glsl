// paged_attention by `dot4`, which the including shader defines.
//
// There are as many threads as a tile has keys. In the products, each takes one key, and then one
// column of the values, for all the rows. The sums go through shared memory to the rows' lanes.
//
// With DECODE, `parts` workgroups take a block's tiles in turn, and store their terms for
// attention_sum.comp. Otherwise one workgroup adds them as it goes.
//
// lavapipe ends all loops after 65,535 turns in total. A row may see 1,025 tiles, so the loops of
// one tile that are not unrolled must stay below 60 turns.

CONSTANT(4) bool DECODE = false;

#define PARTS (DECODE ? parts : 1u)
#include "attention_rows.glsl"
#include "dot16.glsl"

const uint LANE_VECTORS = TILE / 4u / LANES;
// High bytes, and then low ones.
shared uvec4 q_codes[2][ROWS][D_TILES * CHUNKS], weights[2][ROWS][CHUNKS];
shared ivec4 sums[ROWS][TILE / 4u];
shared vec4 dk[TILE / 4u], dv[TILE / 4u];
// Of each row: its largest score as an integer of the same order, l, and the bits of max u.
shared int row_scores[ROWS];
shared uint row_sums[ROWS], row_tops[ROWS];
shared uvec2 chunks[CHUNKS];

uvec2 place;
// Of this thread's key, and of its column. All quads are asked for at once.
uvec4 kh[D_TILES * CHUNKS], kl[D_TILES * CHUNKS], values[CHUNKS];

uint own_vector(uint v) { return v * LANES + own_lane(); }

// Neighbours start at different quads, or their loads would all meet in one bank of the cache.
uint own_quad(uint i, uint count) {
    return HEAD_SIZE == 0u ? i : (i + gl_LocalInvocationIndex % 4u * 2u) % count;
}

#define EACH_KEY_QUAD EACH(i, D_TILES * CHUNKS) if (i < HEAD_ELEMS / 16u)
// It is not unrolled, since a short dispatch spends much of its time on fetching its code.
#define EACH_ROW [[dont_unroll]] for (uint row = 0u; row < block_rows; ++row)

void store_sum(uint row, int sum) {
    sums[row][gl_LocalInvocationIndex / 4u][gl_LocalInvocationIndex % 4u] = sum;
}

void fetch_keys() {
    EACH_KEY_QUAD {
        uint first = 16u * own_quad(i, HEAD_ELEMS / 16u);
        kh[i] = load_key(place, false, first), kl[i] = load_key(place, true, first);
    }
}

void fetch_values(uint d_tile) {
    uint column = min(d_tile * TILE + gl_LocalInvocationIndex, HEAD_ELEMS - 1u);
    EACH(i, CHUNKS) values[i] = load_values(chunks[own_quad(i, CHUNKS)], column);
}

// sums[row][key] = qh . kh + ((qh . kl + ql . kh) >> 8).
void multiply_keys() {
    EACH_ROW {
        int high = 0, mixed = 0;
        EACH_KEY_QUAD {
            uint quad = own_quad(i, HEAD_ELEMS / 16u);
            uvec4 qh = q_codes[0][row][quad], ql = q_codes[1][row][quad];
            high = dot16(qh, kh[i], high), mixed = dot16(qh, kl[i], dot16(ql, kh[i], mixed));
        }
        store_sum(row, high + (mixed >> 8));
    }
}

// sums[row][column] = the pv of a D tile's columns.
void multiply_values(uint d_tile) {
    if (d_tile > 0u) fetch_values(d_tile);
    EACH_ROW {
        int high = 0, low = 128;
        EACH(i, CHUNKS) {
            high = dot16(weights[0][row][own_quad(i, CHUNKS)], values[i], high);
            low = dot16(weights[1][row][own_quad(i, CHUNKS)], values[i], low);
        }
        store_sum(row, high + (low >> 8));
    }
}

// From the bits of a float to an integer of the same order, and back.
int ordered(int bits) { return bits ^ (bits >> 31 & int(MAGNITUDE)); }

// attention.score and attention.tile: from the sums of the keys to the weights of the values.
Term weigh_keys(int tile) {
    int first = lowest - tile * int(TILE), last = highest - tile * int(TILE);
    uint row = own_row(), l = 0u, largest = 0u;
    vec4 s[LANE_VECTORS], u[LANE_VECTORS];
    float most = NO_SCORE;
    EACH(v, LANE_VECTORS) {
        s[v] = vec4(sums[row][own_vector(v)]) * dk[own_vector(v)] * dq;
        EACH(i, 4u) {
            int key = int(4u * own_vector(v) + i);
            s[v][i] = key >= first && key <= last ? s[v][i] : NO_SCORE;
            most = max(most, s[v][i]);
        }
    }
    atomicMax(row_scores[row], ordered(floatBitsToInt(most)));
    barrier();
    float m = ceiling(intBitsToFloat(ordered(row_scores[row])));
    EACH(v, LANE_VECTORS) {
        vec4 steps = dv[own_vector(v)];
        EACH(i, 4u) {
            u[v][i] = weigh(s[v][i], m, steps[i], l);
            largest = max(largest, floatBitsToUint(u[v][i]));
        }
    }
    atomicAdd(row_sums[row], l), atomicMax(row_tops[row], largest);
    barrier();
    Term term = term_of(m, row_sums[row], row_tops[row]);
    EACH(v, LANE_VECTORS) {
        uvec2 codes = weight_codes(u[v], weight_rounder(term));
        EACH(low, 2u) weights[low][row][own_vector(v) / 4u][own_vector(v) % 4u] = codes[low];
    }
    return term;
}

void score_keys(int tile) {
    uint key = gl_LocalInvocationIndex, position = own_position(tile), page = page_of(position);
    place = place_of(position, page);
    vec2 steps = load_steps(place, page);
    fetch_keys();
    if (key % CHUNK_KEYS == 0u) chunks[key / CHUNK_KEYS] = chunk_of(place);
    if (key < ROWS) row_scores[key] = int(SIGN), row_sums[key] = row_tops[key] = 0u;
    barrier();
    multiply_keys();
    // They take the keys' registers, and arrive during the float steps.
    fetch_values(0u);
    dk[key / 4u][key % 4u] = steps.x, dv[key / 4u][key % 4u] = steps.y;
    barrier();
}

void store_terms(uint word, uvec4 bits) {
    write_aligned(OUT, address_of(OUT, 4u * word), 16u, bits);
}

void main() {
    if (!find_rows()) return;
    [[dont_unroll]] for (uint word = own_lane(); word < D_TILES * TILE / 4u; word += LANES) {
        uvec2 codes = query_codes(word);
        EACH(low, 2u) q_codes[low][own_row()][word / 4u][word % 4u] = codes[low];
    }
    Totals totals = first_totals();
    uint part = gl_WorkGroupID.x % PARTS;
    uint own_first = lowest / TILE, own_tiles = highest < 0 ? 0u : highest / TILE + 1u - own_first;
    if (DECODE && exists && part == 0u && own_lane() == 0u)
        store_terms(out_at, uvec4(own_tiles, floatBitsToUint(totals.l), 0u, 0u));

    vec4 o[D_TILES][LANE_VECTORS];
    EACH(d_tile, D_TILES)
        EACH(v, LANE_VECTORS) o[d_tile][v] = vec4(0.0);
    [[dont_unroll]] for (int tile = first_tile + int(part); tile <= last_tile; tile += int(PARTS)) {
        score_keys(tile);
        Term term = weigh_keys(tile);
        vec2 factors = add_term(totals, term);
        uint at = out_at + term_at(tile - own_first, HEAD_ELEMS);
        bool stores = DECODE && tile - own_first < own_tiles;
        if (stores && own_lane() == 0u)
            store_terms(at, floatBitsToUint(vec4(term.m, term.l, term.top, 0.0)));
        EACH(d_tile, D_TILES) {
            barrier();
            if (d_tile * TILE < HEAD_ELEMS) multiply_values(d_tile);
            barrier();
            EACH(v, LANE_VECTORS) {
                uint column = d_tile * TILE + 4u * own_vector(v);
                vec4 pv = vec4(sums[own_row()][own_vector(v)]);
                o[d_tile][v] = o[d_tile][v] * factors.x + pv * factors.y;
                if (stores && column < HEAD_ELEMS)
                    store_terms(at + 4u + column, floatBitsToUint(pv));
            }
        }
    }
    if (DECODE || !exists) return;
    float factor = final_factor(totals);
    EACH(d_tile, D_TILES)
        EACH(v, LANE_VECTORS) {
            uint column = d_tile * TILE + 4u * own_vector(v);
            if (column < HEAD_ELEMS) store_result(Q_DTYPE, out_at + column, o[d_tile][v], factor);
        }
}
