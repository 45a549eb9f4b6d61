#version 450
// fold_activations. A workgroup takes one token, and a thread a run of it in each turn. A RESIDENT
// token is one turn, and stays in registers. Any other is read thrice, twice from the cache.
//
// Every product and quotient of floats here is a step of the spec. All that threads combine are
// integers, so atomics in any order give the same bits.
#include "types.glsl"

CONSTANT(0) uint X_DTYPE = FLOAT32;
CONSTANT(1) bool RESIDENT = false;
CONSTANT(2) uint GROUP_THREADS = THREADS;
CONSTANT(3) uint RUN = 16u;

#define EACH_INPUT(DO) DO(0, X)
#define EACH_OUTPUT(DO) DO(1, CODES) DO(2, MULTIPLIERS) DO(3, STEPS)
#define ARGUMENTS uint k, blocks
#include "memory.glsl"
#include "floats.glsl"

layout(local_size_x_id = 2) in;

const uint BLOCK_RUNS = FOLD_BLOCK_ELEMS / RUN, TURN_BLOCKS = GROUP_THREADS / BLOCK_RUNS;
const uint MOST_BLOCKS = SHARED_WORDS(RESIDENT ? TURN_BLOCKS : FOLD_MAX_K / FOLD_BLOCK_ELEMS);
const float LIMIT_F32 = float(FOLD_LIMIT), TICKS_F32 = float(FOLD_TICKS);

// Of each block: the bits of a, and the sum that h is made of.
shared uint amaxes[MOST_BLOCKS], magnitudes[MOST_BLOCKS];
// Of the token: the bits of top, T and H.
shared uint top_bits, weighted_ticks, heights;

float x[RUN];

uint column_of(uint block) {
    return block * FOLD_BLOCK_ELEMS + gl_LocalInvocationIndex % BLOCK_RUNS * RUN;
}

void load_run(uint block) {
    const uint BYTES = ITEM_BYTES(X_DTYPE), ITEMS = 16u / BYTES;
    uint column = column_of(block);
    uvec4 chunk;
    UNROLL for (uint i = 0u; i < RUN; ++i) {
        uint offset = (gl_WorkGroupID.x * k + column + i) * BYTES;
        if (i % ITEMS == 0u)
            chunk = load_any_chunk(X, offset, 16u, valid_items(column + i, k, ITEMS) * BYTES);
        x[i] = upcast(X_DTYPE, get_item(chunk, 8u * BYTES, i % ITEMS));
    }
}

void store_codes(uint block, float inverse_step, bool usable) {
    UNROLL for (uint first = 0u; first < RUN; first += 16u) {
        uvec4 codes = uvec4(0u);
        // The rounder's own low byte is zero, so that of the sum is the code.
        UNROLL for (uint i = 0u; i < 16u; ++i)
            put_item(codes, 8u, i, floatBitsToUint(x[first + i] * inverse_step + ROUNDER));
        uint offset = gl_WorkGroupID.x * blocks * FOLD_BLOCK_ELEMS + column_of(block) + first;
        store_chunk(CODES, offset, 16u, usable ? codes : uvec4(0u), 16u);
    }
}

uint ticks_of(uint block, float per_amax) {
    return uint(uintBitsToFloat(amaxes[block]) * per_amax) + 1u;
}

#define EACH_BLOCK                                                                       \
    for (uint turn = 0u, block = own_block; (!RESIDENT || turn == 0u) && block < blocks; \
         ++turn, block += TURN_BLOCKS)

void main() {
    uint own = gl_LocalInvocationIndex, own_block = own / BLOCK_RUNS, token = gl_WorkGroupID.x;
    if (RESIDENT) load_run(own_block);
    for (uint block = own; block < blocks; block += GROUP_THREADS)
        amaxes[block] = magnitudes[block] = 0u;
    if (own == 0u) top_bits = weighted_ticks = heights = 0u;
    barrier();

    EACH_BLOCK {
        if (!RESIDENT) load_run(block);
        uint amax = 0u;
        UNROLL for (uint i = 0u; i < RUN; ++i)
            amax = max(amax, magnitude_bits(x[i]));
        atomicMax(amaxes[block], amax);
    }
    barrier();

    // A special token goes through the same steps, and their results are dropped.
    EACH_BLOCK {
        if (!RESIDENT) load_run(block);
        float amax = uintBitsToFloat(max(amaxes[block], floatBitsToUint(BLOCK_FLOOR)));
        float per_unit = divide(LIMIT_F32, amax);
        uint sum = 0u;
        UNROLL for (uint i = 0u; i < RUN; ++i)
            sum += uint(abs(x[i]) * per_unit);
        atomicAdd(magnitudes[block], sum);
        if (own % BLOCK_RUNS == 0u) atomicMax(top_bits, amaxes[block]);
    }
    barrier();

    float top = uintBitsToFloat(top_bits), per_amax = divide(TICKS_F32, top);
    for (uint block = own; block < blocks; block += GROUP_THREADS) {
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
        if (!RESIDENT) load_run(block);
        uint multiplier = usable ? CEIL_DIV(ticks_of(block, per_amax) * budget, total) | 1u : 1u;
        if (own % BLOCK_RUNS == 0u) store_item(MULTIPLIERS, 4u, token * blocks + block, multiplier);
        store_codes(block, divide(1.0, dx * float(int(multiplier))), usable);
    }
}
