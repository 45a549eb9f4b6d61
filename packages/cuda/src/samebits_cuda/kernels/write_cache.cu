// write_cache. A thread block takes one head of some tokens, and 8 threads share a token. The
// values turn in shared memory, so that neighbouring lanes write neighbouring slots.
#include "cache.cuh"

struct Arguments {
    u8* cache;
    const u8 *k, *v;
    const int* slots;
    i64 tokens, heads, pages, k_stride, v_stride;
};

constexpr int HEAD_THREADS = 8, TOKENS = THREADS / HEAD_THREADS, RUN = 16,
              RUNS = ceil_div(HEAD, HEAD_THREADS* RUN);

DEVICE int column_of(int run) { return (run * HEAD_THREADS + threadIdx.x % HEAD_THREADS) * RUN; }

// Or -1.
DEVICE int slot_of(const Arguments& a, i64 token) {
    const int slot = token < a.tokens ? a.slots[token] : -1;
    return slot >= 0 && slot / PAGE < a.pages ? slot : -1;
}

DEVICE Quantizer load_head(float (&x)[RUNS * RUN], const u8* head, bool exists) {
#pragma unroll
    for (int run = 0; run < RUNS; ++run)
        load_run<X>((float (&)[RUN])x[run * RUN], head + column_of(run) * sizeof(X),
                    exists ? HEAD - column_of(run) : 0);
    return Quantizer::of<HEAD_THREADS>(x);
}

extern "C" __global__ void __launch_bounds__(THREADS) write_cache(const Arguments a) {
    __shared__ u32 values[TOKENS][HEAD / 4 + 1];
    let_next_kernel_start();
    wait_for_previous_kernel();
    const u32 head = blockIdx.x % u32(a.heads), own = threadIdx.x / HEAD_THREADS,
              lane = threadIdx.x % TOKENS;
    const i64 first_token = i64(blockIdx.x / u32(a.heads)) * TOKENS, token = first_token + own;
    float k[RUNS * RUN], v[RUNS * RUN];
    const int slot = slot_of(a, token), turned_slot = slot_of(a, first_token + lane);
    Quantizer of_k =
        load_head(k, a.k + (token * a.k_stride + head * HEAD) * sizeof(X), token < a.tokens);
    Quantizer of_v =
        load_head(v, a.v + (token * a.v_stride + head * HEAD) * sizeof(X), token < a.tokens);
    const bool finite = of_k.counts_as_finite() && of_v.counts_as_finite();
    if (!finite) of_k.step = of_v.step = 0.0f;

    const Page<u8> page(a.cache, slot / PAGE, a.heads, head);
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
        if (slot < 0 || column_of(run) >= HEAD) break;
        Chunk<RUN> high, low;
#pragma unroll
        for (int i = 0; i < RUN / 4; ++i) {
            of_k.split(high.word[i], low.word[i], k + run * RUN + 4 * i);
            values[own][column_of(run) / 4 + i] = of_v.bytes(v + run * RUN + 4 * i);
        }
        *(Chunk<RUN>*)(page.key(0, slot % PAGE) + column_of(run)) = high;
        *(Chunk<RUN>*)(page.key(1, slot % PAGE) + column_of(run)) = low;
    }
    if (slot >= 0 && threadIdx.x % HEAD_THREADS == 0) {
        *(float*)page.dk(slot % PAGE) = of_k.step;
        *(u32*)page.dv(slot % PAGE) = finite ? __float_as_uint(of_v.step) : NAN_F32;
    }
    __syncthreads();
    const Page<u8> turned(a.cache, turned_slot / PAGE, a.heads, head);
    for (int word = threadIdx.x / TOKENS; word < HEAD / 4 && turned_slot >= 0;
         word += HEAD_THREADS) {
#pragma unroll
        for (int i = 0; i < 4; ++i)
            *turned.value(4 * word + i, turned_slot % PAGE) = values[lane][word] >> 8 * i;
    }
}
