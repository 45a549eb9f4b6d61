#version 450
// fold_activations. A workgroup takes one token, and a thread RUNS runs of it in each turn. A
// RESIDENT token is one turn, and stays in registers. Any other is read thrice, twice from the
// cache. A resident one may be NORMED first, for normed_matmul.
//
// Every product and quotient of floats here is a step of the spec. All that threads combine are
// integers, so atomics in any order give the same bits.
#include "types.glsl"

CONSTANT(0) uint X_DTYPE = FLOAT32;
CONSTANT(1) bool RESIDENT = false;
CONSTANT(2) uint GROUP_THREADS = THREADS;
CONSTANT(3) uint RUNS = 2u;
CONSTANT(4) bool NORMED = false;

#define EACH_INPUT(DO) DO(0, X) DO(1, CHANGE) DO(2, WEIGHT)
#define EACH_OUTPUT(DO) DO(3, CODES) DO(4, MULTIPLIERS) DO(5, STEPS) DO(6, SUM)
#define ARGUMENTS uint k, blocks, eps_bits
#include "memory.glsl"
#include "floats.glsl"
#include "vectors.glsl"
#include "add.glsl"
#include "norms.glsl"

layout(local_size_x_id = 2) in;

const uint BLOCK_THREADS = FOLD_BLOCK_ELEMS / 8u / RUNS;
const uint TURN_BLOCKS = GROUP_THREADS / BLOCK_THREADS;
const uint MOST_BLOCKS = SHARED_WORDS(RESIDENT ? TURN_BLOCKS : FOLD_MAX_K / FOLD_BLOCK_ELEMS);
const float LIMIT_F32 = float(FOLD_LIMIT), TICKS_F32 = float(FOLD_TICKS);

// Of each block: the bits of a, and the sum that h is made of.
shared uint amaxes[MOST_BLOCKS], magnitudes[MOST_BLOCKS];
// Of the token: the bits of top, T and H.
shared uint top_bits, weighted_ticks, heights;

Run x[RUNS];

uint column_of(uint block, uint run) {
    return block * FOLD_BLOCK_ELEMS + 8u * (gl_LocalInvocationIndex % BLOCK_THREADS * RUNS + run);
}

uint valid_of(uint block, uint run) { return valid_floats(column_of(block, run), k, 8u); }

void load_x(uint block) {
    EACH(run, RUNS)
        x[run] = load_run(X, X_DTYPE, gl_WorkGroupID.x * k + column_of(block, run),
                          valid_of(block, run));
}

// normed_matmul.value. Past K, x stays zero unless the token is special.
void add_and_norm(uint block) {
    Run change[RUNS], weight[RUNS];
    uint row = gl_WorkGroupID.x * k, amax = 0u;
    EACH(run, RUNS) {
        uint column = column_of(block, run), valid = valid_of(block, run);
        change[run] = load_run(CHANGE, X_DTYPE, row + column, valid);
        weight[run] = load_run(WEIGHT, X_DTYPE, column, valid);
    }
    start_reducing();
    EACH(run, RUNS) {
        if (valid_of(block, run) == 0u) continue;
        EACH(v, 2u) x[run][v] = rounded(X_DTYPE, add(X_DTYPE, x[run][v], change[run][v]));
        store_run(SUM, X_DTYPE, row + column_of(block, run), x[run], valid_of(block, run));
        amax = largest_magnitude(amax, x[run]);
    }
    float s = norm_scale(amax);
    uvec2 squares = uvec2(0u);
    EACH(run, RUNS) squares = plus(squares, squares_of(x[run], s));
    float r = norm_factor(squares, s, k, uintBitsToFloat(eps_bits));
    EACH(run, RUNS)
        EACH(v, 2u) x[run][v] = rounded(X_DTYPE, normed(x[run][v], s, r, weight[run][v]));
}

void store_codes(uint block, float inverse_step, bool usable) {
    const uint ELEMS = RUNS > 1u ? 16u : 8u;
    EACH(part, 8u * RUNS / ELEMS) {
        uvec4 codes = uvec4(0u);
        EACH(i, ELEMS) {
            float own = x[2u * part + i / 8u][i / 4u % 2u][i % 4u];
            // The rounder's own low byte is zero, so that of the sum is the code.
            put_item(codes, 8u, i, floatBitsToUint(own * inverse_step + ROUNDER));
        }
        uint offset = gl_WorkGroupID.x * blocks * FOLD_BLOCK_ELEMS + column_of(block, 2u * part);
        store_chunk(CODES, offset, ELEMS, usable ? codes : uvec4(0u), ELEMS);
    }
}

uint ticks_of(uint block, float per_amax) {
    return uint(uintBitsToFloat(amaxes[block]) * per_amax) + 1u;
}

#define EACH_BLOCK                                                                       \
    for (uint turn = 0u, block = own_block; (!RESIDENT || turn == 0u) && block < blocks; \
         ++turn, block += TURN_BLOCKS)

// Where a thread takes a whole block.
#define EACH_SUMMARY                                                                               \
    [[dont_unroll]] for (uint turn = 0u, block = own; (!RESIDENT || turn == 0u) && block < blocks; \
                         ++turn, block += GROUP_THREADS)

void main() {
    uint own = gl_LocalInvocationIndex, own_block = own / BLOCK_THREADS, token = gl_WorkGroupID.x;
    if (RESIDENT) load_x(own_block);
    if (NORMED) add_and_norm(own_block);
    EACH_SUMMARY { amaxes[block] = magnitudes[block] = 0u; }
    if (own == 0u) top_bits = weighted_ticks = heights = 0u;
    barrier();

    EACH_BLOCK {
        if (!RESIDENT) load_x(block);
        uint amax = 0u;
        EACH(run, RUNS) amax = largest_magnitude(amax, x[run]);
        atomicMax(amaxes[block], amax);
    }
    barrier();

    // A special token goes through the same steps, and their results are dropped.
    EACH_BLOCK {
        if (!RESIDENT) load_x(block);
        float amax = uintBitsToFloat(max(amaxes[block], floatBitsToUint(BLOCK_FLOOR)));
        float per_unit = divide(LIMIT_F32, amax);
        uint sum = 0u;
        EACH(run, RUNS)
            EACH(i, 8u) sum += uint(abs(x[run][i / 4u][i % 4u]) * per_unit);
        atomicAdd(magnitudes[block], sum);
        if (own % BLOCK_THREADS == 0u) atomicMax(top_bits, amaxes[block]);
    }
    barrier();

    float top = uintBitsToFloat(top_bits), per_amax = divide(TICKS_F32, top);
    EACH_SUMMARY {
        uint mean = magnitudes[block] / FOLD_BLOCK_ELEMS;
        uint height = clamp(mean + FOLD_HEIGHT_MARGIN, FOLD_LEAST_HEIGHT, FOLD_LIMIT);
        atomicAdd(weighted_ticks, ticks_of(block, per_amax) * height);
        atomicAdd(heights, height);
    }
    barrier();

    int spare = int(FOLD_BUDGET - heights);
    uint budget = uint(max(spare - int(heights), spare >> 1)), total = max(weighted_ticks, 1u);
    float dx = top * divide(float(int(total)), TICKS_F32 * float(int(FOLD_LIMIT * budget)));
    bool is_zero = is_below(top, FOLD_AMAX_FLOOR);
    bool usable = !is_zero && is_finite(top) && is_below(dx, FOLD_STEP_CEILING);
    if (own == 0u)
        store_item(STEPS, 4u, token, usable ? floatBitsToUint(dx) : is_zero ? 0u : NAN_F32);
    EACH_BLOCK {
        if (!RESIDENT) load_x(block);
        uint multiplier = usable ? CEIL_DIV(ticks_of(block, per_amax) * budget, total) | 1u : 1u;
        if (own % BLOCK_THREADS == 0u)
            store_item(MULTIPLIERS, 4u, token * blocks + block, multiplier);
        store_codes(block, divide(1.0, dx * float(int(multiplier))), usable);
    }
}
