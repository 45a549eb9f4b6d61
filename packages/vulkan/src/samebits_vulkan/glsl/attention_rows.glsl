// What the shaders of paged_attention share: finding their rows and keys, and the float steps.
//
// A row is one head of one query. A workgroup takes a block of ROWS rows that share their sequence
// and their keys' head, and goes through the tiles that those see. LANES threads share a row. The
// including shader defines PARTS, the workgroups that share a block.

CONSTANT(0) uint GROUP_THREADS = 128u;
CONSTANT(1) uint ROWS = 8u;
// With 0 and LATE_DTYPE, the arguments tell them, so that one pipeline serves all.
CONSTANT(2) uint HEAD_SIZE = 0u;
CONSTANT(30) uint DTYPE = LATE_DTYPE;
// The most tiles along a head's size D. Each has as many elements as a tile has keys.
CONSTANT(3) uint D_TILES = 2u;

#define EACH_INPUT(DO) \
    DO(0, Q) DO(1, CACHE) DO(2, PAGE_TABLE) DO(3, Q_LENGTHS) DO(4, K_LENGTHS) DO(5, STARTS)
#define EACH_OUTPUT(DO) DO(6, OUT)
// The windows of the lengths are whole. The others start at the launch's own queries and sequences.
#define ARGUMENTS                                                                               \
    uint late_dtype, head_size, q_pitch, q_head_pitch, out_pitch, out_head_pitch, first_query,  \
        queries, first_sequence, sequences, all_sequences, has_starts, first_kv_head, kv_heads, \
        all_kv_heads, group_heads, pages, page_size, table_width, consecutive, window,          \
        factor_bits, parts
#include "attention_order.glsl"
#include "lengths.glsl"

#define Q_DTYPE (DTYPE != LATE_DTYPE ? DTYPE : late_dtype)
#define HEAD_ELEMS (HEAD_SIZE != 0u ? HEAD_SIZE : head_size)
const uint LANES = GROUP_THREADS / ROWS;
#include "heads.glsl"

layout(local_size_x_id = 0) in;

// A chunk is as many keys as always lie on one page.
const uint TILE = ATTENTION_TILE_KEYS, CHUNK_KEYS = 16u, CHUNKS = TILE / CHUNK_KEYS;

const int FAR = 1 << 30;

struct Block {
    // Its sequence, the queries before that and in it, and where the block starts among its rows.
    uint sequence, before, count, first_row;
};

// The positions that any row of the block sees, and those that all do.
struct Spans {
    int first, last, first_common, last_common;
};

// All shared variables take multiples of 16 bytes, here and in attention_matrices.comp. NVIDIA's
// driver packs them, and a matrix that is loaded from a misaligned array is wrong.
shared uint counts[GROUP_THREADS], amaxes[SHARED_WORDS(ROWS)];
shared Block block;
shared Spans spans;

uint kv_head, block_rows, q_at, out_at;
// Whether q has this thread's row, and whether a sequence does.
bool exists, is_real;
// This thread's row sees the positions from `lowest` to `highest`.
int lowest, highest, first_tile, last_tile;
// dq', and what makes codes of the head.
float dq, q_multiplier;

uint own_row() { return gl_LocalInvocationIndex / LANES; }

// attention.sequences. The rows of q in no sequence count as one more.
uint queries_of(uint b) { return b < all_sequences ? counted(load_word(Q_LENGTHS, b)) : FAR; }

// How many of the first `count` queries are the launch's own.
uint own_queries(uint count) {
    return clamp(count, first_query, first_query + queries) - first_query;
}

uint rows_of(uint before, uint count) {
    return (own_queries(before + count) - own_queries(before)) * group_heads;
}

// Each sequence may end in a block that is not full, but no query needs more blocks than it would
// alone. The host launches as many as this gives for the end.
uint first_block(uint b, uint before) {
    uint own = own_queries(before);
    return min(own * group_heads / ROWS + b - first_sequence, own * CEIL_DIV(group_heads, ROWS));
}

// Every workgroup adds up the lengths, which is quicker than a dispatch of its own would be.
void find_block(uint index) {
    uint own = gl_LocalInvocationIndex, all = first_sequence + sequences;
    uint each = CEIL_DIV(all, GROUP_THREADS), first = own * each, end = min(first + each, all);
    uint sum = 0u, before = 0u;
    [[dont_unroll]] for (uint b = first; b < end; ++b)
        sum += queries_of(b);
    counts[own] = sum;
    if (own < ROWS) amaxes[own] = 0u;
    if (own == 0u) block.count = 0u, spans = Spans(FAR, -1, 0, FAR);
    barrier();
    [[dont_unroll]] for (uint other = 0u; first < end && other < own; ++other)
        before += counts[other];
    [[dont_unroll]] for (uint b = first; b < end; ++b) {
        uint count = queries_of(b), skipped = index - first_block(b, before);
        if (b >= first_sequence && skipped < CEIL_DIV(rows_of(before, count), ROWS))
            block = Block(b, before, count, skipped * ROWS);
        before += count;
    }
    barrier();
}

// attention.pages. It is `pages` or more if the cache lacks it.
uint page_of(uint position) {
    uint index = position / page_size, b = block.sequence - first_sequence;
    if (consecutive != 0u) return load_word(PAGE_TABLE, b) + index;
    return index < table_width ? load_word(PAGE_TABLE, b * table_width + index) : ~0u;
}

// attention.visible. A row whose first or last page is missing is NaN, as one that sees nothing is.
// Taking it for such a row bounds the tiles by the table and the cache, whatever the lengths are.
void find_span(uint query) {
    uint start = has_starts != 0u ? counted(load_word(STARTS, block.sequence)) : 0u;
    uint end = start + counted(load_word(K_LENGTHS, block.sequence));
    int last = int(end - (block.before + block.count - first_query - query));
    int first = max(last - int(window) + 1, int(start));
    if (first <= last && max(page_of(first), page_of(last)) < pages) lowest = first, highest = last;
}

// False if the workgroup has no rows. Every thread must call it.
bool find_rows() {
    kv_head = gl_WorkGroupID.x / PARTS % kv_heads;
    // The last blocks see the most keys, so they start first.
    find_block((gl_NumWorkGroups.x - 1u - gl_WorkGroupID.x) / PARTS / kv_heads);
    if (block.count == 0u) return false;
    uint row = block.first_row + own_row(), query = own_queries(block.before) + row / group_heads;
    uint head = kv_head * group_heads + row % group_heads, amax = 0u;
    q_at = query * q_pitch + head * q_head_pitch;
    out_at = query * out_pitch + head * out_head_pitch;
    block_rows = min(rows_of(block.before, block.count) - block.first_row, ROWS);
    exists = own_row() < block_rows;
    is_real = exists && block.sequence < all_sequences;
    lowest = 0, highest = -1;
    if (is_real) {
        amax = lane_amax(Q, Q_DTYPE, q_at);
        find_span(query);
    }
    atomicMax(amaxes[own_row()], amax);
    if (highest >= 0) atomicMin(spans.first, lowest), atomicMax(spans.last, highest);
    barrier();
    amax = amaxes[own_row()];
    first_tile = spans.first >> findMSB(TILE), last_tile = spans.last >> findMSB(TILE);
    float step = counts_as_finite(amax) ? step_of(amax) : 0.0;
    q_multiplier = step > 0.0 ? divide(WIDE_LIMIT, uintBitsToFloat(amax)) : 0.0;
    dq = floored(step * uintBitsToFloat(factor_bits), ATTENTION_FACTOR_FLOOR);
    // A head that is not finite sees nothing, and so gives NaN.
    if (!counts_as_finite(amax)) lowest = 0, highest = -1;
    return true;
}

// A row in no sequence gives +0, as any does whose O stays 0 while its L is not.
Totals first_totals() { return Totals(NO_SCORE, is_real ? 0.0 : 1.0); }

// A word of the row's high bytes, and one of its low ones. Past the head's end they are zeros.
uvec2 query_codes(uint word) {
    ivec4 codes = ivec4(0);
    if (q_multiplier > 0.0 && 4u * word < HEAD_ELEMS)
        codes = nearest_integers(load_floats(Q, Q_DTYPE, q_at + 4u * word, 4u) * q_multiplier);
    return uvec2(pack_high_bytes(codes), pack_bytes(codes));
}

// A thread takes one key of a tile. Those past the last that is seen repeat it, to spare loads.
uint own_position(int tile) {
    return min(tile * TILE + gl_LocalInvocationIndex % TILE, spans.last);
}

// The address of a position's head on its page, and its slot there. Page 0 stands in for a missing
// one, and dv tells that it was missing.
uvec2 place_of(uint position, uint page) {
    uint head = (page < pages ? page : 0u) * all_kv_heads + first_kv_head + kv_head;
    return uvec2(address_of(CACHE, head * PAGE_HEAD_BYTES), position % page_size);
}

uvec2 chunk_of(uvec2 place) { return uvec2(place.x, place.y / CHUNK_KEYS * CHUNK_KEYS); }

// dk and dv.
vec2 load_steps(uvec2 place, uint page) {
    uint at = place.x / 4u + place.y;
    uint dv = page < pages ? read_word(CACHE, at + DV_AT / 4u) : NAN_F32;
    return uintBitsToFloat(uvec2(read_word(CACHE, at + DK_AT / 4u), dv));
}

// Sixteen of a key's high or low bytes, from element `first` on.
uvec4 load_key(uvec2 place, bool low, uint first) {
    return read_quad(CACHE, (place.x + (low ? KL_AT : KH_AT) + place.y * HEAD_ELEMS + first) / 16u);
}

// One element of the values of a chunk.
uvec4 load_values(uvec2 place, uint column) {
    return read_quad(CACHE, (place.x + VALUES_AT + column * page_size + place.y) / 16u);
}

// attention.tile. From 2^23 on, an f32 is an integer already.
float ceiling(float s) {
    if (!is_below(s, 8388608.0)) return s;
    float whole = float(int(s));
    return whole < s ? whole + 1.0 : whole;
}

// Gives u, and adds the key's share to l. An unseen key has NO_SCORE, and its share rounds to 0
// unless the row sees nothing at all.
float weigh(float s, float m, float dv, inout uint l) {
    const float SUM_ROUNDER = ROUNDER / ATTENTION_SUM_UNIT;
    float z = max(s - m, float(int(ATTENTION_LEAST_POWER))), f = fraction_of(z);
    float p = (ATTENTION_POLYNOMIAL_0 * f + ATTENTION_POLYNOMIAL_1) * f + ATTENTION_POLYNOMIAL_2;
    p = times_whole_power(p * f + 1.0, z);
    l += floatBitsToUint(p + SUM_ROUNDER) - floatBitsToUint(SUM_ROUNDER);
    return s == NO_SCORE ? 0.0 : p * dv;
}

// `largest` is the bits of max u.
Term term_of(float m, uint l, uint largest) {
    uint top = largest & EXPONENT;
    return Term(m, top == EXPONENT ? nan() : m == NO_SCORE ? 0.0 : float(l), uintBitsToFloat(top));
}

// Its last bit is a weight's unit. So adding it to u rounds that, and leaves the weight plus 128
// in the low half.
float weight_rounder(Term term) { return term.top * ((ROUNDER + 128.0) / ATTENTION_WEIGHT_UNIT); }

// A word of the high bytes of four weights, and one of their low bytes.
uvec2 weight_codes(vec4 u, float rounder) {
    const uint EVEN = 0x00ff00ffu;
    uvec4 bits = floatBitsToUint(u + rounder);
    uvec2 halves = bits.xy & 0xffffu | bits.zw << 16u;
    return uvec2(halves.x >> 8u & EVEN | halves.y & ~EVEN,
                 (halves.x & EVEN | halves.y << 8u & ~EVEN) ^ 128u * EACH_BYTE);
}
