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
#include "vectors.glsl"
#include "norms.glsl"

layout(local_size_x_id = 4) in;

#define EACH_RUN                                                                        \
    for (uint tile = 0u; tile < (RESIDENT ? 1u : k); tile += 8u * RUNS * GROUP_THREADS) \
    EACH(run, RUNS)
#define COLUMN (tile + 8u * (run * GROUP_THREADS + gl_LocalInvocationIndex))
#define VALID valid_floats(COLUMN, k, 8u)

void main() {
    uint row = gl_WorkGroupID.x * k, amax = 0u;
    Run x[RUNS];
    EACH_RUN {
        x[run] = load_run(X, X_DTYPE, row + COLUMN, VALID);
        amax = largest_magnitude(amax, x[run]);
    }
    start_reducing();
    float s = norm_scale(amax);
    uvec2 squares = uvec2(0u);
    EACH_RUN {
        if (!RESIDENT) x[run] = load_run(X, X_DTYPE, row + COLUMN, VALID);
        squares = plus(squares, squares_of(x[run], s));
    }
    float r = norm_factor(squares, s, k, uintBitsToFloat(eps_bits));
    EACH_RUN {
        if (!RESIDENT) x[run] = load_run(X, X_DTYPE, row + COLUMN, VALID);
        Run y = load_run(WEIGHT, WEIGHT_DTYPE, COLUMN, VALID);
        EACH(v, 2u) y[v] = normed(x[run][v], s, r, y[v]);
        store_run(OUT, X_DTYPE, row + COLUMN, y, VALID);
    }
}
