#version 450
// rms_norm. A workgroup takes one row, a tile at a time, and a thread has RUNS runs of a tile. A
// RESIDENT row is one tile, and stays in registers. Any other is read thrice, twice from the cache.
#include "types.glsl"

CONSTANT(0) uint X_DTYPE = FLOAT32;
CONSTANT(1) uint WEIGHT_DTYPE = FLOAT32;
CONSTANT(2) uint RUNS = 1u;
CONSTANT(3) bool RESIDENT = false;
CONSTANT(4) uint GROUP_THREADS = 128u;

#define EACH_INPUT(DO) DO(0, X) DO(1, WEIGHT)
#define EACH_OUTPUT(DO) DO(2, OUT)
#define ARGUMENTS uint k, eps_bits
#include "memory.glsl"
#include "floats.glsl"

layout(local_size_x_id = 4) in;

const uint RUN = 8u, TILE_ELEMS = GROUP_THREADS * RUNS * RUN, RADIX = 16u;
const float LARGEST_TO_SPLIT = 1.0e30, WORD = 4294967296.0;
shared uvec2 of_threads[GROUP_THREADS];
shared float of_row;

uint column_of(uint tile, uint run) {
    return tile + (run * GROUP_THREADS + gl_LocalInvocationIndex) * RUN;
}

void load_run(out float values[RUN], uint slot, uint dtype, uint row, uint column) {
    uint bytes = ITEM_BYTES(dtype), items = 16u / bytes;
    uvec4 chunk;
    UNROLL for (uint i = 0u; i < RUN; ++i) {
        uint valid = valid_items(column + i, k, items);
        if (i % items == 0u)
            chunk = load_any_chunk(slot, (row + column + i) * bytes, 16u, valid * bytes);
        values[i] = upcast(dtype, get_item(chunk, 8u * bytes, i % items));
    }
}

uint downcast_ordinary(float value) {
    return X_DTYPE == BFLOAT16 ? floatBitsToUint(round_to_bits(value, 8u)) >> 16u
                               : downcast_number(X_DTYPE, value);
}

void store_run(float values[RUN], uint row, uint column) {
    const uint BYTES = ITEM_BYTES(X_DTYPE), ITEMS = 16u / BYTES;
    // A NaN or a huge value is rare, and shows in the sum.
    float witness = abs(values[0]);
    UNROLL for (uint i = 1u; i < RUN; ++i)
        witness += abs(values[i]);
    UNROLL for (uint first = 0u; first < RUN; first += ITEMS) {
        uvec4 chunk = uvec4(0u);
        if (is_below(witness, LARGEST_TO_SPLIT)) {
            UNROLL for (uint i = 0u; i < ITEMS; ++i)
                put_item(chunk, 8u * BYTES, i, downcast_ordinary(values[first + i]));
        } else {
            UNROLL for (uint i = 0u; i < ITEMS; ++i)
                put_item(chunk, 8u * BYTES, i, downcast(X_DTYPE, values[first + i]));
        }
        uint valid = valid_items(column + first, k, ITEMS);
        store_chunk(OUT, (row + column + first) * BYTES, 16u, chunk, valid * BYTES);
    }
}

// Numbers of 64 bits are two words, the low one first, since a device may have no wider type.
uvec2 combine(uvec2 a, uvec2 b, bool adding) {
    uint carry, low = uaddCarry(a.x, b.x, carry);
    return adding ? uvec2(low, a.y + b.y + carry) : uvec2(max(a.x, b.x), 0u);
}

// The low word is exact modulo 2^32. A sum of floats is within 2^27 of the whole, which tells the
// high word in fewer integer steps than carries would.
uvec2 squares_of(float x[RUN], float s) {
    uint low = 0u;
    float roughly = 0.0;
    UNROLL for (uint i = 0u; i < RUN; ++i) {
        float t = x[i] * s;
        int q = nearest_integer(t);
        low += uint(q * q), roughly += t * t;
    }
    return uvec2(low, nearest_integer((roughly - float(low)) * (1.0 / WORD)));
}

// For the first thread alone, so that the others are spared the work on the result.
uvec2 reduce(uvec2 value, bool adding) {
    uint own = gl_LocalInvocationIndex;
    of_threads[own] = value;
    barrier();
    if (own < RADIX) {
        UNROLL for (uint i = RADIX; i < GROUP_THREADS; i += RADIX)
            value = combine(value, of_threads[own + i], adding);
        of_threads[own] = value;
    }
    barrier();
    if (own == 0u) UNROLL
        for (uint i = 1u; i < RADIX; ++i) value = combine(value, of_threads[i], adding);
    return value;
}

#include "wide.glsl"

float floored(float factor) { return is_below(factor, RMS_NORM_FACTOR_FLOOR) ? 0.0 : factor; }

void main() {
    uint row = gl_WorkGroupID.x * k, end = RESIDENT ? 1u : k;
    float x[RUNS][RUN];

    uint amax = floatBitsToUint(RMS_NORM_AMAX_FLOOR);
    for (uint tile = 0u; tile < end; tile += TILE_ELEMS) {
        UNROLL for (uint run = 0u; run < RUNS; ++run) {
            load_run(x[run], X, X_DTYPE, row, column_of(tile, run));
            UNROLL for (uint i = 0u; i < RUN; ++i)
                amax = max(amax, magnitude_bits(x[run][i]));
        }
    }
    uint power = reduce(uvec2(amax, 0u), false).x & EXPONENT;
    // Powers of two divide by their exponents.
    if (gl_LocalInvocationIndex == 0u)
        of_row =
            uintBitsToFloat(floatBitsToUint(RMS_NORM_SCALED_AMAX) - power + floatBitsToUint(1.0));
    barrier();
    float s = of_row;

    uvec2 squares = uvec2(0u);
    for (uint tile = 0u; tile < end; tile += TILE_ELEMS) {
        UNROLL for (uint run = 0u; run < RUNS; ++run) {
            if (!RESIDENT) load_run(x[run], X, X_DTYPE, row, column_of(tile, run));
            squares = combine(squares, squares_of(x[run], s), true);
        }
    }
    squares = reduce(squares, true);
    if (gl_LocalInvocationIndex == 0u) {
        float d = divide(to_float(squares), float(int(k))) + (uintBitsToFloat(eps_bits) * s) * s;
        of_row = power == EXPONENT ? nan() : d == 0.0 ? 0.0 : divide(1.0, square_root(d));
    }
    barrier();
    float r = of_row;

    for (uint tile = 0u; tile < end; tile += TILE_ELEMS) {
        UNROLL for (uint run = 0u; run < RUNS; ++run) {
            float y[RUN];
            if (!RESIDENT) load_run(x[run], X, X_DTYPE, row, column_of(tile, run));
            load_run(y, WEIGHT, WEIGHT_DTYPE, 0u, column_of(tile, run));
            UNROLL for (uint i = 0u; i < RUN; ++i)
                y[i] = floored(x[run][i] * s * r) * floored(y[i]);
            store_run(y, row, column_of(tile, run));
        }
    }
}
