// rms_norm. A thread block takes one row, a tile at a time, and a thread has RUNS runs of a tile. A
// RESIDENT row is one tile, and stays in registers. Any other is read thrice, twice from the cache.
#include "norm.cuh"

struct Arguments {
    const u8 *x, *weight;
    u8* out;
    i64 k, eps_bits;
};

constexpr int TILE_ELEMS = THREADS * RUNS * RUN;
static_assert(RMS_NORM_X_FILL == 0 && RMS_NORM_WEIGHT_FILL == 0, "load_chunk fills with zeros");

DEVICE int column_of(int tile, int run) { return tile + (run * THREADS + threadIdx.x) * RUN; }

template <class T> struct Tile {
    Chunk<RUN * sizeof(T)> runs[RUNS];

    DEVICE void load(const u8* row, int tile, int k) {
#pragma unroll
        for (int run = 0; run < RUNS; ++run) {
            const int column = column_of(tile, run);
            runs[run] = load_chunk<RUN * sizeof(T)>(row + column * sizeof(T),
                                                    (k - column) * int(sizeof(T)));
        }
    }
    DEVICE float operator[](int i) const {
        return upcast<T>(runs[i / RUN].template get<8 * sizeof(T)>(i % RUN));
    }
};

extern "C" __global__ void __launch_bounds__(THREADS) rms_norm(const Arguments a) {
    wait_for_previous_kernel();
    let_next_kernel_start();
    const int k = a.k, end = RESIDENT ? 1 : k;
    const i64 row = blockIdx.x * a.k * sizeof(X);
    Tile<X> x;
    Tile<Weight> weight;
    if (RESIDENT) x.load(a.x + row, 0, k), weight.load(a.weight, 0, k);

    Norm norm;
    for (int tile = 0; tile < end; tile += TILE_ELEMS) {
        if (!RESIDENT) x.load(a.x + row, tile, k);
#pragma unroll
        for (int i = 0; i < RUNS * RUN; ++i) norm.measure(x[i]);
    }
    norm.find_scale();

    for (int tile = 0; tile < end; tile += TILE_ELEMS) {
        if (!RESIDENT) x.load(a.x + row, tile, k);
#pragma unroll
        for (int i = 0; i < RUNS * RUN; ++i) norm.add_square(x[i]);
    }
    norm.find_factor(k, __uint_as_float(a.eps_bits));

    for (int tile = 0; tile < end; tile += TILE_ELEMS) {
        if (!RESIDENT) x.load(a.x + row, tile, k), weight.load(a.weight, tile, k);
#pragma unroll
        for (int run = 0; run < RUNS; ++run) {
            float y[RUN];
#pragma unroll
            for (int i = 0; i < RUN; ++i)
                y[i] = norm.apply(x[run * RUN + i], weight[run * RUN + i]);
            const int column = column_of(tile, run);
            store_chunk(a.out + row + column * sizeof(X), downcast_all<X, RUN>(y),
                        (k - column) * int(sizeof(X)));
        }
    }
}
