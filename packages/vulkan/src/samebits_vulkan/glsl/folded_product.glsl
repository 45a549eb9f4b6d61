// What the shaders of the folded matmul share: their buffers, x, and the result.

// A workgroup's tile, and into how many slices its threads split K.
CONSTANT(0) uint ROWS = 16u;
CONSTANT(1) uint TOKENS = 16u;
CONSTANT(2) uint GROUP_THREADS = THREADS;
CONSTANT(3) uint K_SLICES = 1u;
// For grouped_matmul. A token then stands for an entry of EXPERTS. A tile of several takes them
// from the ORDER that sort_choices.comp has made.
CONSTANT(28) bool GROUPED = false;
const bool SORTED = GROUPED && TOKENS > 1u;
// With INT32, the result is S. LATE_DTYPE stands for a byte of `late_dtypes`.
CONSTANT(29) uint OUT_DTYPE = LATE_DTYPE;
CONSTANT(30) uint BIAS_DTYPE = LATE_DTYPE;

#define EACH_INPUT(DO)                                                       \
    DO(0, X_CODES_OR_SUMS) DO(1, X_MULTIPLIERS) DO(2, X_STEPS) DO(3, WEIGHT) \
    DO(4, ROW_FACTORS) DO(5, BIAS) DO(6, EXPERTS_OR_ORDER)
#define EACH_OUTPUT(DO) DO(7, OUT)
// A launch takes `k_tiles` of x's `x_blocks`. A weight that outgrows a binding takes several: each
// after the first `adds` to S, and one of no K tiles makes the results from those SUMS.
//
// From `experts` on they are grouped_matmul's. `skipped` results of x's first row come before this
// launch's.
#define ARGUMENTS                                                                      \
    uint m, n, k_tiles, x_blocks, k_tile_bytes, out_pitch, late_dtypes, adds, experts, \
        first_expert, own_experts, expert_bytes, expert_rows, choices, skipped, table_words[4]
#include "memory.glsl"
#include "floats.glsl"
#include "scales.glsl"
#include "folding.glsl"
#include "choices.glsl"

layout(local_size_x_id = 2) in;

const uint X_CODES = X_CODES_OR_SUMS, SUMS = X_CODES_OR_SUMS, BLOCK_QUADS = FOLD_BLOCK_ELEMS / 16u;
const uint EXPERTS = EXPERTS_OR_ORDER, ORDER = EXPERTS_OR_ORDER;

#define out_dtype (OUT_DTYPE == LATE_DTYPE ? late_dtypes & 0xffu : OUT_DTYPE)
#define bias_dtype (BIAS_DTYPE == LATE_DTYPE ? late_dtypes >> 8u : BIAS_DTYPE)

// The workgroup's tile, and its matrix in the windows.
uint first_row, first_token, end_token, matrix;

// The row of the result for one of the tile's tokens. Those past its end repeat the last one.
uint out_row(uint token) {
    uint own = min(first_token + token, end_token - 1u);
    return SORTED ? load_word(ORDER, own) : own;
}

uint x_row(uint token) { return GROUPED ? (skipped + out_row(token)) / choices : out_row(token); }

// As tile_at, with `row_tile` counted from the workgroup's first row in its matrix.
uint own_tile_at(uint k_tile, uint row_tile) {
    return tile_at(k_tile, first_row / TILE_ROWS + row_tile) + matrix * (expert_bytes / 16u);
}

vec2 load_own_factors(uint row_tile, uint row) {
    return load_pair_factors(matrix * expert_rows, first_row / TILE_ROWS + row_tile, row);
}

uvec4 load_x(uint row, uint quad) {
    return read_quad(X_CODES, address_of(X_CODES, 0u) / 16u + row * x_blocks * BLOCK_QUADS + quad);
}

uint load_multiplier(uint row, uint block) {
    return load_word(X_MULTIPLIERS, row * x_blocks + block);
}

// What the results need beside S is loaded first, so that no workgroup ends by waiting for it.
struct FourRows {
    uvec4 masks;  // Zero where F is.
    vec4 steps, biases;
};
shared FourRows of_rows[ROWS / 4u];
shared float x_steps[SHARED_WORDS(TOKENS)];

// Every thread must call it, and a barrier must follow.
void share_factors() {
    share_levels(GROUP_THREADS);
    // The last threads take Dx, so that it is loaded beside the rows' factors and not after them.
    uint token = GROUP_THREADS - 1u - gl_LocalInvocationIndex;
    if (token < TOKENS) x_steps[token] = uintBitsToFloat(load_word(X_STEPS, x_row(token)));
    [[dont_unroll]] for (uint own = gl_LocalInvocationIndex; own < ROWS / 4u;
                         own += GROUP_THREADS) {
        FourRows rows = FourRows(uvec4(0u), vec4(nan()), vec4(0.0));
        UNROLL for (uint i = 0u; i < 4u; ++i) {
            if (GROUPED && matrix == own_experts) continue;
            uint row = min(first_row + 4u * own + i, n - 1u), bias = matrix * out_pitch + row;
            uint at = address_of(ROW_FACTORS, 8u * (matrix * expert_rows + row));
            uvec4 factors = read_aligned(ROW_FACTORS, at, 8u);
            rows.masks[i] = factors.x == 0u ? 0u : ~0u, rows.steps[i] = uintBitsToFloat(factors.y);
            if (bias_dtype != ABSENT)
                rows.biases[i] =
                    flush(upcast(bias_dtype, load_item(BIAS, ITEM_BYTES(bias_dtype), bias)));
        }
        of_rows[own] = rows;
    }
}

// folded_matmul.output, for four rows of the tile from `row` on, as far as they and the token
// exist. The brackets and roundings are the spec's.
void store_results(uint token, uint row, uvec4 sums) {
    uint valid = valid_items(first_row + row, n, 4u), bytes = ITEM_BYTES(out_dtype);
    if (first_token + token >= end_token || valid == 0u) return;
    uint at = out_row(token) * out_pitch + first_row + row;
    FourRows rows = of_rows[row / 4u];
    uvec4 bits = sums & rows.masks;
    UNROLL for (uint i = 0u; i < 4u; ++i) {
        if (out_dtype != INT32) {
            float y = float(int(bits[i])) * (x_steps[token] * rows.steps[i]);
            bits[i] = downcast(out_dtype, bias_dtype != ABSENT ? flush(y + rows.biases[i]) : y);
        } else if (adds != 0u && i < valid) {
            bits[i] += OUT_1[address_of(OUT, 0u) / 4u + at + i];
        }
    }
    if (bytes == 2u) bits.xy = bits.xz | bits.yw << 16u;
    store_chunk(OUT, at * bytes, 4u * bytes, bits, valid * bytes);
}

// False if nothing is left to do for this workgroup. Those that share weights are neighbours, so
// that the weights are read from memory once.
bool find_tile() {
    first_row = gl_WorkGroupID.x * ROWS, first_token = 0u, end_token = m, matrix = 0u;
    if (SORTED) {
        uint row_groups = CEIL_DIV(n, ROWS), at = m + gl_WorkGroupID.x / row_groups * 3u;
        first_row = gl_WorkGroupID.x % row_groups * ROWS, matrix = load_word(ORDER, at);
        first_token = load_word(ORDER, at + 1u), end_token = load_word(ORDER, at + 2u);
    } else if (m > TOKENS) {  // A short workgroup would feel the division.
        uint token_groups = CEIL_DIV(m, TOKENS);
        first_row = gl_WorkGroupID.x / token_groups * ROWS;
        first_token = gl_WorkGroupID.x % token_groups * TOKENS;
    }
    if (!GROUPED) return true;
    if (!SORTED) matrix = matrix_of(load_word(EXPERTS, first_token));
    if (matrix == ELSEWHERE || first_token >= end_token) return false;
    if (matrix < own_experts) return true;
    share_factors();
    barrier();
    // Any sums give NaN here. Given a constant 0, lavapipe 22.3 would take 0 * NaN for 0.
    [[dont_unroll]] for (uint at = 4u * gl_LocalInvocationIndex; at < TOKENS * ROWS;
                         at += 4u * GROUP_THREADS)
        store_results(at / ROWS, at % ROWS, uvec4(at));
    return false;
}
