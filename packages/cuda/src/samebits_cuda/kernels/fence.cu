// Ends a prepare. A matmul reads its weight without waiting for the kernel just ahead of it, so
// that kernel must never be one that writes the weight.
struct Arguments {
    i64 unused;
};

extern "C" __global__ void fence(const Arguments) {}
