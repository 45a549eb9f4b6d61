#version 450
// paged_attention by int8 cooperative matrices, of whatever shape the device has.
//
// A subgroup takes MMA_ROWS rows, and keeps their q, their scores and their O in matrices. The
// workgroup shares the keys and values, a stage at a time: a D tile of the high and the low bytes
// of half a tile's keys, or one of its values. The next stage is loaded while one is multiplied.
//
// Which thread has which element of a matrix is unknown, but it is the same for all of one type.
// So the float steps go element by element, and what belongs to a row or to a key is loaded as a
// matrix with a stride of 0. The keys are dealt out to four matrices in turn, so that one element
// of each makes a word of weights.
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_basic : require
#extension GL_EXT_shader_explicit_arithmetic_types_int8 : require
#include "types.glsl"

CONSTANT(4) uint MMA_ROWS = 16u;
CONSTANT(5) uint MMA_TOKENS = 16u;
CONSTANT(6) uint MMA_ELEMS = 32u;

#define PARTS 1u
#include "attention_rows.glsl"
#include "cooperative.glsl"

const uint HALF = TILE / 2u, TILE_MMAS = TILE / MMA_TOKENS, HALF_MMAS = TILE_MMAS / 2u;
const uint DEPTH_MMAS = TILE / MMA_ELEMS, DEAL_KEYS = 4u * MMA_TOKENS;
const uint TURNS = TILE * CHUNKS / GROUP_THREADS;
// In words. The four more avoid bank conflicts.
const uint PITCH = TILE / 4u + 4u, OWN_PITCH = MMA_TOKENS + 4u;

shared uint cells[TILE * PITCH];
// Each subgroup has room for one matrix of words.
shared uint scratch[ROWS * OWN_PITCH];
// dk and dv in the order of the matrices, and the keys of the first one.
shared uint steps[2u * TILE], first_keys[MMA_TOKENS];
// For even and odd tiles.
shared uvec2 chunks[2][CHUNKS];

// The high bytes, and the low ones.
Left q[2][D_TILES * DEPTH_MMAS], weights[2][DEPTH_MMAS];
// These hold the bits of floats. A score gives way to its u.
Sums scores[TILE_MMAS], o[D_TILES * TILE_MMAS];
Sums high[HALF_MMAS], low[HALF_MMAS];
uvec4 fetched[TURNS];

#define EACH_ELEMENT UNROLL for (int e = 0; e < o[0].length(); ++e)
#define FLOAT(matrix) intBitsToFloat(matrix[e])

uint scratch_at() { return gl_SubgroupID * MMA_ROWS * OWN_PITCH; }

void to_scratch(Sums matrix) {
    subgroup_barrier();
    coopMatStore(matrix, scratch, scratch_at(), OWN_PITCH, ROW_MAJOR);
    subgroup_barrier();
}

uint from_scratch(uint column) { return scratch[own_row() * OWN_PITCH + column]; }

// From the value that the lanes of each row have.
Sums by_row(int value) {
    subgroup_barrier();
    if (own_lane() == 0u) scratch[scratch_at() + own_row() % MMA_ROWS] = value;
    subgroup_barrier();
    Sums matrix;
    coopMatLoad(matrix, scratch, scratch_at(), 0u, COLUMN_MAJOR);
    return matrix;
}

Sums by_row(float value) { return by_row(floatBitsToInt(value)); }

Sums by_key(uint first) {
    Sums matrix;
    coopMatLoad(matrix, steps, first, 0u, ROW_MAJOR);
    return matrix;
}

// A key's place among the columns of the matrices.
uint dealt(uint key) {
    return key / DEAL_KEYS * DEAL_KEYS + key % 4u * MMA_TOKENS + key % DEAL_KEYS / 4u;
}

// Threads share out the quads of a stage by turns. The remainder bounds a thread's number.
uint line_of(uint turn) {
    return (turn * GROUP_THREADS + gl_LocalInvocationIndex % GROUP_THREADS) / CHUNKS;
}

uint own_quad() { return gl_LocalInvocationIndex % CHUNKS; }

// A tile's stages are the D tiles of each half of its keys, and then those of its values.
void fetch(int tile, uint stage) {
    uint part = stage / D_TILES, first = stage % D_TILES * TILE;
    EACH(turn, TURNS) {
        uint line = line_of(turn), key = part * HALF + line % HALF;
        if (part < 2u) {
            uvec2 place = chunks[tile & 1][key / CHUNK_KEYS] + uvec2(0u, key % CHUNK_KEYS);
            uint elem = min(first + 16u * own_quad(), HEAD_ELEMS - 16u);
            fetched[turn] = load_key(place, line >= HALF, elem);
        } else {
            uint column = min(first + line, HEAD_ELEMS - 1u);
            fetched[turn] = load_values(chunks[tile & 1][own_quad()], column);
        }
    }
}

void start_stage(int tile, uint stage) {
    barrier();  // The last one has been read.
    EACH(turn, TURNS) {
        uint line = stage < 2u * D_TILES ? dealt(line_of(turn)) : line_of(turn);
        EACH(i, 4u) cells[line * PITCH + 4u * own_quad() + i] = fetched[turn][i];
    }
    if (stage + 1u < 3u * D_TILES) fetch(tile, stage + 1u);
    if (stage + 1u == 3u * D_TILES && tile < last_tile) fetch(tile + 1, 0u);
    barrier();
}

Right load_stage(uint line, uint mma) {
    Right matrix;
    coopMatLoad(matrix, cells, line * PITCH + mma * MMA_ELEMS / 4u, PITCH, COLUMN_MAJOR);
    return matrix;
}

void load_query(uint d_tile, uint plane, uint mma) {
    uint at = gl_SubgroupID * MMA_ROWS * PITCH + mma * MMA_ELEMS / 4u;
    Left matrix;
    coopMatLoad(matrix, cells, at, PITCH, ROW_MAJOR);
    q[plane][d_tile * DEPTH_MMAS + mma] = matrix;
}

void load_queries() {
    const uint WORDS = TILE / 4u / LANES;
    uint at = own_row() * PITCH + own_lane();
    EACH(d_tile, D_TILES) {
        uvec2 codes[WORDS];
        EACH_MATRIX(i, WORDS, codes[i] = query_codes((d_tile * WORDS + i) * LANES + own_lane()));
        EACH(plane, 2u) {
            barrier();
            EACH_MATRIX(i, WORDS, cells[at + i * LANES] = codes[i][plane]);
            barrier();
            EACH_MATRIX(mma, DEPTH_MMAS, load_query(d_tile, plane, mma));
        }
    }
}

// Past the head's end, q is 0.
void add_key_products(uint d_tile, uint j, uint mma) {
    if (d_tile * TILE + mma * MMA_ELEMS >= HEAD_ELEMS) return;
    Right kh = load_stage(j * MMA_TOKENS, mma), kl = load_stage(HALF + j * MMA_TOKENS, mma);
    Left qh = q[0][d_tile * DEPTH_MMAS + mma], ql = q[1][d_tile * DEPTH_MMAS + mma];
    low[j] = coopMatMulAdd(ql, kh, low[j]);
    high[j] = coopMatMulAdd(qh, kh, high[j]);
    low[j] = coopMatMulAdd(qh, kl, low[j]);
}

// attention.score, for matrix `j` of a half.
void score_keys(uint part, uint d_tile, uint j, Sums row_steps) {
    if (d_tile == 0u) high[j] = low[j] = Sums(0);
    EACH_MATRIX(mma, DEPTH_MMAS, add_key_products(d_tile, j, mma));
    if (d_tile + 1u < D_TILES) return;
    Sums dk = by_key(part * HALF + j * MMA_TOKENS), s = high[j], mixed = low[j];
    EACH_ELEMENT {
        float sum = float(s[e] + (mixed[e] >> 8));
        s[e] = floatBitsToInt(sum * FLOAT(dk) * FLOAT(row_steps));
    }
    scores[part * HALF_MMAS + j] = s;
}

void hide_keys(uint j, Sums after_first, Sums span) {
    Sums s = scores[j];
    uint key = j / 4u * DEAL_KEYS + j % 4u;
    EACH_ELEMENT {
        bool is_seen = uint(after_first[e]) + key < uint(span[e]);
        s[e] = is_seen ? s[e] : floatBitsToInt(NO_SCORE);
    }
    scores[j] = s;
}

// attention.visible.
void hide_unseen(int tile) {
    Sums keys;
    coopMatLoad(keys, first_keys, 0u, 0u, ROW_MAJOR);
    Sums after_first = keys + by_row(tile * int(TILE) - lowest);
    Sums span = by_row(highest + 1 - lowest);
    EACH_MATRIX(j, TILE_MMAS, hide_keys(j, after_first, span));
}

void keep_largest(inout Sums most, Sums s) {
    EACH_ELEMENT most[e] = floatBitsToInt(max(FLOAT(most), FLOAT(s)));
}

void weigh_matrix(uint j, Sums m, inout Sums l, inout Sums largest) {
    Sums s = scores[j], dv = by_key(TILE + j * MMA_TOKENS);
    EACH_ELEMENT {
        uint sum = l[e];
        s[e] = floatBitsToInt(weigh(FLOAT(s), FLOAT(m), FLOAT(dv), sum));
        l[e] = int(sum), largest[e] = int(max(uint(largest[e]), uint(s[e])));
    }
    scores[j] = s;
}

void pack_weights(uint deal, Sums rounder) {
    const uint DEAL_MMAS = DEAL_KEYS / MMA_ELEMS;
    Sums a = scores[4u * deal], b = scores[4u * deal + 1u];
    Sums c = scores[4u * deal + 2u], d = scores[4u * deal + 3u];
    EACH_ELEMENT {
        uvec2 codes = weight_codes(vec4(FLOAT(a), FLOAT(b), FLOAT(c), FLOAT(d)), FLOAT(rounder));
        a[e] = int(codes.x), b[e] = int(codes.y);
    }
    EACH(plane, 2u) {
        if (plane == 0u) to_scratch(a);
        if (plane == 1u) to_scratch(b);
        EACH(mma, DEAL_MMAS) {
            Left matrix;
            coopMatLoad(matrix, scratch, scratch_at() + mma * MMA_ELEMS / 4u, OWN_PITCH, ROW_MAJOR);
            weights[plane][deal * DEAL_MMAS + mma] = matrix;
        }
    }
}

// attention.tile: from the scores to the weights of the values.
Term weigh_keys() {
    Sums most = scores[0], l = Sums(0), largest = Sums(0);
    EACH_MATRIX(j, TILE_MMAS - 1u, keep_largest(most, scores[j + 1u]));
    to_scratch(most);
    float m = NO_SCORE;
    EACH(column, MMA_TOKENS) m = max(m, uintBitsToFloat(from_scratch(column)));
    m = ceiling(m);
    most = by_row(m);
    EACH_MATRIX(j, TILE_MMAS, weigh_matrix(j, most, l, largest));

    uint row_l = 0u, row_largest = 0u;
    to_scratch(l);
    EACH(column, MMA_TOKENS) row_l += from_scratch(column);
    to_scratch(largest);
    EACH(column, MMA_TOKENS) row_largest = max(row_largest, from_scratch(column));
    Term term = term_of(m, row_l, row_largest);
    Sums rounder = by_row(weight_rounder(term));
    EACH_MATRIX(deal, TILE / DEAL_KEYS, pack_weights(deal, rounder));
    return term;
}

void add_value_products(uint j, uint mma) {
    Right v = load_stage(j * MMA_TOKENS, mma);
    high[0] = coopMatMulAdd(weights[0][mma], v, high[0]);
    low[0] = coopMatMulAdd(weights[1][mma], v, low[0]);
}

// attention.order, for matrix `j` of a D tile's columns.
void add_values(uint d_tile, uint j, Sums decay, Sums factor) {
    if (d_tile * TILE + j * MMA_TOKENS >= HEAD_ELEMS) return;
    high[0] = Sums(0), low[0] = Sums(128);
    EACH_MATRIX(mma, DEPTH_MMAS, add_value_products(j, mma));
    Sums sum = o[d_tile * TILE_MMAS + j];
    EACH_ELEMENT {
        float pv = float(high[0][e] + (low[0][e] >> 8));
        sum[e] = floatBitsToInt(FLOAT(sum) * FLOAT(decay) + pv * FLOAT(factor));
    }
    o[d_tile * TILE_MMAS + j] = sum;
}

void store_results(float factor) {
    [[dont_unroll]] for (uint first = 0u; first < HEAD_ELEMS; first += MMA_TOKENS) {
        // A GPU's registers cannot be indexed at run time.
        Sums sum = o[0];
        if (EMULATED) sum = o[first / MMA_TOKENS];
        EACH(j, D_TILES * TILE_MMAS) {
            if (!EMULATED && j * MMA_TOKENS == first) sum = o[j];
        }
        to_scratch(sum);
        for (uint at = 4u * own_lane(); exists && at < MMA_TOKENS; at += 4u * LANES) {
            vec4 four;
            EACH(i, 4u) four[i] = uintBitsToFloat(from_scratch(at + i));
            store_result(Q_DTYPE, out_at + first + at, four, factor);
        }
    }
}

// A key's page and then its steps are asked for a tile ahead.
vec2 share_place(int tile, uint page) {
    uint key = gl_LocalInvocationIndex;
    uvec2 place = place_of(own_position(tile), page);
    if (key < TILE && key % CHUNK_KEYS == 0u) chunks[tile & 1][key / CHUNK_KEYS] = chunk_of(place);
    return load_steps(place, page);
}

void main() {
    uint own = gl_LocalInvocationIndex;
    if (own < MMA_TOKENS) first_keys[own] = 4u * own;
    if (!find_rows()) return;
    if (exists) atomicMax(spans.first_common, lowest), atomicMin(spans.last_common, highest);
    vec2 own_steps;
    if (first_tile <= last_tile)
        own_steps = share_place(first_tile, page_of(own_position(first_tile)));
    load_queries();
    if (first_tile <= last_tile) fetch(first_tile, 0u);
    Sums row_steps = by_row(dq);
    Totals totals = first_totals();
    EACH_MATRIX(j, D_TILES * TILE_MMAS, o[j] = Sums(0));

    [[dont_unroll]] for (int tile = first_tile; tile <= last_tile; ++tile) {
        uint next_page = page_of(own_position(tile + 1));
        if (own < TILE) EACH(i, 2u) steps[i * TILE + dealt(own)] = floatBitsToUint(own_steps[i]);
        EACH(part, 2u) {
            if (part == 1u) own_steps = share_place(tile + 1, next_page);
            EACH(d_tile, D_TILES) {
                start_stage(tile, part * D_TILES + d_tile);
                EACH_MATRIX(j, HALF_MMAS, score_keys(part, d_tile, j, row_steps));
            }
        }
        if (tile * int(TILE) < spans.first_common || (tile + 1) * int(TILE) - 1 > spans.last_common)
            hide_unseen(tile);
        vec2 factors = add_term(totals, weigh_keys());
        Sums decay = by_row(factors.x), factor = by_row(factors.y);
        EACH(d_tile, D_TILES) {
            start_stage(tile, 2u * D_TILES + d_tile);
            EACH_MATRIX(j, TILE_MMAS, add_values(d_tile, j, decay, factor));
        }
    }
    store_results(final_factor(totals));
}
