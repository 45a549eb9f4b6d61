// Ends a prepare. A matmul reads its weight without waiting for the kernels just ahead of it. This
// one starts only once the weight is written, and no later one can start before it has.
struct Arguments {
    i64 unused;
};

extern "C" __global__ void fence(const Arguments) {}
