// paged_attention, but for its two integer products, which the including shader defines.
//
// A row is one head of one query. A workgroup takes a block of ROWS rows that share their sequence
// and their keys' head, and goes through the tiles that those see. Each product takes its left side
// from shared memory, as high and low bytes, and its right side from the cache, and leaves its sums
// in shared memory. For the float steps between them, LANES threads share a row.
//
// With DECODE, `parts` workgroups take a block's tiles in turn, and store their terms for
// attention_sum.comp. Otherwise one workgroup adds them as it goes.
//
// lavapipe ends all loops after 65,535 turns in total. A row may see 1,025 tiles, so the loops of
// one tile that are not unrolled must stay below 64 turns.

CONSTANT(0) uint GROUP_THREADS = 128u;
CONSTANT(1) uint ROWS = 8u;
// With 0, the argument tells it, so that one pipeline serves all.
CONSTANT(2) uint HEAD_SIZE = 0u;
// A head has so many slabs at most, each of as many elements as a tile has keys.
CONSTANT(3) uint SLABS = 2u;
CONSTANT(4) bool DECODE = false;

#define EACH_INPUT(DO) DO(0, Q) DO(1, CACHE) DO(2, PAGE_TABLE) DO(3, SEQUENCES)
#define EACH_OUTPUT(DO) DO(4, OUT)
#define ARGUMENTS                                                                                  \
    uint dtype, head_size, q_pitch, q_head_pitch, out_pitch, out_head_pitch, first_query, queries, \
        sequences, real_sequences, first_kv_head, kv_heads, all_kv_heads, group_heads, pages,      \
        page_size, table_width, consecutive, window, factor_bits, parts
#include "attention_order.glsl"

#define HEAD_ELEMS (HEAD_SIZE != 0u ? HEAD_SIZE : head_size)
const uint LANES = GROUP_THREADS / ROWS;
#include "heads.glsl"

layout(local_size_x_id = 0) in;

// A chunk is as many keys as always lie on one page.
const uint TILE = ATTENTION_TILE_KEYS, CHUNK_KEYS = 16u, LANE_VECTORS = TILE / 4u / LANES;
// In words. The four more avoid bank conflicts. Low bytes lie ROWS lines after their high ones.
const uint Q_PITCH = SLABS * TILE / 4u + 4u, WEIGHT_PITCH = TILE / 4u + 4u, SUM_PITCH = TILE + 4u;
shared uint q_codes[2u * ROWS * Q_PITCH], weights[2u * ROWS * WEIGHT_PITCH];
shared int sums[ROWS * SUM_PITCH];
shared float dk[TILE], dv[TILE], lane_scores[GROUP_THREADS];
shared uvec2 of_lanes[GROUP_THREADS];
// For each chunk of the tile: the address of its page's head, and its first slot on that page.
shared uvec2 chunks[TILE / CHUNK_KEYS];
shared int first_tile, last_tile;

// sums[row][key] = qh . kh + ((qh . kl + ql . kh) >> 8).
void multiply_keys();
// sums[row][column] = the pv of a slab's columns.
void multiply_values(uint slab);

// Of the launch's own sequences and heads.
uint sequence, kv_head;
// This thread's row sees the positions from `lowest` to `highest`.
int lowest, highest;

uint own_row() { return gl_LocalInvocationIndex / LANES; }
uint own_column(uint vector) { return 4u * (vector * LANES + own_lane()); }

// The addresses, in words, of a key's high bytes and of its entry in a line of values.
uint key_word(uint key) {
    uvec2 chunk = chunks[key / CHUNK_KEYS];
    return (chunk.x + KH_AT + (chunk.y + key % CHUNK_KEYS) * HEAD_ELEMS) / 4u;
}

uint value_word(uint key, uint column) {
    uvec2 chunk = chunks[key / CHUNK_KEYS];
    return (chunk.x + VALUES_AT + column * page_size + chunk.y + key % CHUNK_KEYS) / 4u;
}

// Of the launch's own queries, those before sequence b.
uint queries_before(uint b) {
    return clamp(load_word(SEQUENCES, 4u * b), first_query, first_query + queries) - first_query;
}

// Each sequence may end in a block that is not full, so the host launches one more for each.
uint first_block(uint b) { return queries_before(b) * group_heads / ROWS + b; }

// attention.pages. It is `pages` or more if the cache lacks it.
uint page_of(uint position) {
    uint index = position / page_size;
    if (consecutive != 0u) return load_word(PAGE_TABLE, sequence) + index;
    return index < table_width ? load_word(PAGE_TABLE, sequence * table_width + index) : ~0u;
}

// attention.visible. A row whose first or last page is missing is NaN, as one that sees nothing is.
// Taking it for such a row bounds the tiles by the table and the cache, whatever the lengths are.
void find_span(uint query) {
    ivec4 own = ivec4(read_quad(SEQUENCES, address_of(SEQUENCES, 16u * sequence) / 16u));
    int last = own.z + int(first_query + query) - own.x, first = max(last - int(window) + 1, own.y);
    if (first <= last && page_of(first) < pages && page_of(last) < pages) {
        lowest = first, highest = last;
        if (own_lane() == 0u)
            atomicMin(first_tile, first / int(TILE)), atomicMax(last_tile, last / int(TILE));
    }
}

// Gives dq', or NaN if the head is not finite. The codes past its end are zeros.
float quantize_query(bool is_real, uint at) {
    of_lanes[gl_LocalInvocationIndex].x = is_real ? lane_amax(Q, dtype, at) : 0u;
    barrier();
    uint amax = 0u;
    EACH(lane, LANES) amax = max(amax, of_lanes[first_lane() + lane].x);
    float dq = counts_as_finite(amax) ? step_of(amax) : 0.0;
    float multiplier = divide(WIDE_LIMIT, uintBitsToFloat(amax));
    [[dont_unroll]] for (uint word = own_lane(); word < SLABS * TILE / 4u; word += LANES) {
        ivec4 codes = ivec4(0);
        if (dq > 0.0 && 4u * word < HEAD_ELEMS)
            codes = nearest_integers(load_floats(Q, dtype, at + 4u * word, 4u) * multiplier);
        q_codes[own_row() * Q_PITCH + word] = pack_high_bytes(codes);
        q_codes[(ROWS + own_row()) * Q_PITCH + word] = pack_bytes(codes);
    }
    float scaled = floored(dq * uintBitsToFloat(factor_bits), ATTENTION_FACTOR_FLOOR);
    return counts_as_finite(amax) ? scaled : nan();
}

// The products read page 0 in place of a missing one, and dv tells that it was missing.
void find_keys(int tile) {
    uint key = gl_LocalInvocationIndex;
    if (key >= TILE) return;
    uint position = tile * TILE + key, page = page_of(position), slot = position % page_size;
    uint head = (page < pages ? page : 0u) * all_kv_heads + first_kv_head + kv_head;
    uint at = address_of(CACHE, head * PAGE_HEAD_BYTES);
    if (key % CHUNK_KEYS == 0u) chunks[key / CHUNK_KEYS] = uvec2(at, slot);
    dk[key] = uintBitsToFloat(read_word(CACHE, (at + DK_AT) / 4u + slot));
    dv[key] = uintBitsToFloat(page < pages ? read_word(CACHE, (at + DV_AT) / 4u + slot) : NAN_F32);
}

// From 2^23 on, an f32 is an integer already.
float ceiling(float s) {
    if (!is_below(s, 8388608.0)) return s;
    float whole = float(int(s));
    return whole < s ? whole + 1.0 : whole;
}

float probability(float z) {
    float f = fraction_of(z);
    float p = (ATTENTION_POLYNOMIAL_0 * f + ATTENTION_POLYNOMIAL_1) * f + ATTENTION_POLYNOMIAL_2;
    return times_whole_power(p * f + 1.0, z);
}

#define EACH_OWN_KEY EACH(v, LANE_VECTORS) EACH(i, 4u)

// attention.score and attention.tile: from the sums of the keys to the weights of the values.
Term weigh(int tile, float dq) {
    int first = lowest - tile * int(TILE), last = highest - tile * int(TILE);
    vec4 s[LANE_VECTORS], u[LANE_VECTORS];
    float most = NO_SCORE;
    EACH_OWN_KEY {
        int key = int(own_column(v) + i);
        float score = float(sums[own_row() * SUM_PITCH + key]) * dk[key] * dq;
        s[v][i] = key >= first && key <= last ? score : NO_SCORE;
        most = max(most, s[v][i]);
    }
    lane_scores[gl_LocalInvocationIndex] = most;
    barrier();
    EACH(lane, LANES) most = max(most, lane_scores[first_lane() + lane]);
    float m = ceiling(most);

    uint l = 0u, largest = 0u;
    EACH_OWN_KEY {
        int key = int(own_column(v) + i);
        bool is_visible = key >= first && key <= last;
        float p = probability(max(s[v][i] - m, float(int(ATTENTION_LEAST_POWER))));
        l += is_visible ? nearest_integer(p * ATTENTION_SUM_UNIT) : 0;
        u[v][i] = is_visible ? p * dv[key] : 0.0;
        largest = max(largest, magnitude_bits(u[v][i]));
    }
    of_lanes[gl_LocalInvocationIndex] = uvec2(l, largest);
    barrier();
    l = 0u;
    EACH(lane, LANES) {
        uvec2 other = of_lanes[first_lane() + lane];
        l += other.x, largest = max(largest, other.y);
    }

    // A power of two divides by its exponent.
    uint top = largest & EXPONENT;
    uint multiplier = floatBitsToUint(ATTENTION_WEIGHT_UNIT) + floatBitsToUint(1.0) - top;
    EACH(v, LANE_VECTORS) {
        ivec4 codes = nearest_integers(u[v] * uintBitsToFloat(top == 0u ? 0u : multiplier));
        weights[own_row() * WEIGHT_PITCH + own_column(v) / 4u] = pack_high_bytes(codes);
        weights[(ROWS + own_row()) * WEIGHT_PITCH + own_column(v) / 4u] = pack_bytes(codes);
    }
    return Term(m, top == EXPONENT ? nan() : float(l), uintBitsToFloat(top));
}

void store_terms(uint word, uvec4 bits) {
    write_aligned(OUT, address_of(OUT, 4u * word), 16u, bits);
}

void main() {
    uint part = gl_WorkGroupID.x % parts;
    kv_head = gl_WorkGroupID.x / parts % kv_heads;
    // The last blocks see the most keys, so they start first.
    uint block = (gl_NumWorkGroups.x - 1u - gl_WorkGroupID.x) / (parts * kv_heads);
    sequence = 0u;
    for (uint step = 1u << findMSB(sequences); step > 0u; step /= 2u)
        if (sequence + step < sequences && first_block(sequence + step) <= block) sequence += step;
    uint rows = (queries_before(sequence + 1u) - queries_before(sequence)) * group_heads;
    uint first_row = (block - first_block(sequence)) * ROWS, row = first_row + own_row();
    if (block < first_block(sequence) || first_row >= rows) return;
    uint query = queries_before(sequence) + row / group_heads;
    uint head = kv_head * group_heads + row % group_heads;
    uint out_at = query * out_pitch + head * out_head_pitch;
    bool is_real = row < rows && sequence < real_sequences;

    if (gl_LocalInvocationIndex == 0u) first_tile = int(ATTENTION_MAX_KEYS), last_tile = -1;
    float dq = quantize_query(is_real, query * q_pitch + head * q_head_pitch);
    lowest = 0, highest = -1;
    if (is_real && !is_nan(dq)) find_span(query);
    barrier();
    // A row in no sequence gives +0, as any does whose O stays 0 while its L is not.
    Totals totals = Totals(NO_SCORE, is_real ? 0.0 : 1.0);
    uint own_first = lowest / TILE, own_tiles = highest < 0 ? 0u : highest / TILE + 1u - own_first;
    if (DECODE && row < rows && part == 0u && own_lane() == 0u)
        store_terms(out_at, uvec4(own_tiles, floatBitsToUint(totals.l), 0u, 0u));

    vec4 o[SLABS][LANE_VECTORS];
    EACH(slab, SLABS)
        EACH(v, LANE_VECTORS) o[slab][v] = vec4(0.0);
    [[dont_unroll]] for (int tile = first_tile + int(part); tile <= last_tile; tile += int(parts)) {
        find_keys(tile);
        barrier();
        multiply_keys();
        barrier();
        Term term = weigh(tile, dq);
        vec2 factors = add_term(totals, term);
        uint at = out_at + term_at(tile - own_first, HEAD_ELEMS);
        bool stores = DECODE && tile - own_first < own_tiles;
        if (stores && own_lane() == 0u)
            store_terms(at, floatBitsToUint(vec4(term.m, term.l, term.top, 0.0)));
        EACH(slab, SLABS) {
            barrier();
            if (slab * TILE < HEAD_ELEMS) multiply_values(slab);
            barrier();
            EACH(v, LANE_VECTORS) {
                uint column = slab * TILE + own_column(v);
                vec4 pv;
                EACH(i, 4u) pv[i] = float(sums[own_row() * SUM_PITCH + own_column(v) + i]);
                o[slab][v] = o[slab][v] * factors.x + pv * factors.y;
                if (stores && column < HEAD_ELEMS)
                    store_terms(at + 4u + column, floatBitsToUint(pv));
            }
        }
    }
    if (DECODE || row >= rows) return;
    float factor = final_factor(totals);
    EACH(slab, SLABS)
        EACH(v, LANE_VECTORS) {
            uint column = slab * TILE + own_column(v);
            if (column < HEAD_ELEMS) store_result(dtype, out_at + column, o[slab][v], factor);
        }
}
