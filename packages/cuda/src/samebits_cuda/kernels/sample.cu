// sample. A thread block or a cluster takes one row, and sorts nothing. Both filters and the draw
// each ask where a running sum first reaches some amount, and a search by digits answers that from
// histograms.
#include "logits.cuh"

struct Arguments {
    const u8* logits;
    const u64* seeds;
    const u32* positions;
    int* out;
    i64 size, factor_bits, top_k, share;
};

// A thread looks after one bin.
constexpr int DIGIT_BITS = 10, ID_BITS = 20,
              VALUE_BITS = same<X, BF16>  ? 16
                           : same<X, F16> ? 19
                                          : 32;
constexpr u32 LAST_ID = (1 << ID_BITS) - 1;
static_assert(THREADS == 1 << DIGIT_BITS);

// sample.order: no two tokens have the same rank, and a higher one comes first. An f16 subnormal
// has no more significant bits as an f32 than a normal one.
DEVICE u64 rank_of(float logit, int id) {
    const u32 bits = __float_as_uint(floored(logit, SMALLEST_NORMAL));
    const u32 ordered = bits >> 31 ? ~bits : bits | ~MAGNITUDE;
    return u64(ordered >> (32 - VALUE_BITS)) << ID_BITS | (LAST_ID - id);
}

struct Item {
    u64 key;
    u32 amount;
};

// The largest key such that the amounts from there up reach `needed`, which is at least 1.
template <int KEY_BITS, class ItemOf>
DEVICE u64 search(const Logits& logits, u64 needed, ItemOf item_of) {
    __shared__ u32 lows[THREADS], highs[THREADS];
    __shared__ u64 of_warps[THREADS / WARP], found[2];
    u64 prefix = 0;
#pragma unroll 1
    for (int shift = (KEY_BITS - 1) / DIGIT_BITS * DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
        lows[threadIdx.x] = highs[threadIdx.x] = 0;
        __syncthreads();
        logits.each_run([&](const float (&run)[RUN], int first) {
#pragma unroll
            for (int i = 0; i < RUN && first + i < logits.size; ++i) {
                const Item item = item_of(run[i], first + i);
                if (item.key >> shift >> DIGIT_BITS != prefix || !item.amount) continue;
                // The first thread has the highest digit. Shared memory adds only 32 bits at once.
                const u32 bin = ~u32(item.key >> shift) % THREADS;
                if (atomicAdd(&lows[bin], item.amount) + item.amount < item.amount)
                    atomicAdd(&highs[bin], 1);
            }
        });
        __syncthreads();
        const u64 own =
            reduce_cluster<THREADS>(u64(highs[threadIdx.x]) << 32 | lows[threadIdx.x], Plus{});
        u64 running = warp_prefix_sum(own);
        if (threadIdx.x % WARP == WARP - 1) of_warps[threadIdx.x / WARP] = running;
        __syncthreads();
        for (int warp = 0; warp < threadIdx.x / WARP; ++warp) running += of_warps[warp];
        if (running >= needed && running - own < needed)
            found[0] = THREADS - 1 - threadIdx.x, found[1] = running - own;
        __syncthreads();
        prefix = prefix << DIGIT_BITS | found[0], needed -= found[1];
    }
    return prefix;
}

// The u of sample.draw.
DEVICE u64 philox(u64 seed, u32 position) {
    u32 a = position, b = 0, c = 0, d = 0, low_key = seed, high_key = seed >> 32;
#pragma unroll
    for (int round = 0; round < SAMPLE_PHILOX_ROUNDS; ++round) {
        const u64 first = u64(a) * SAMPLE_PHILOX_FACTOR_0, second = u64(c) * SAMPLE_PHILOX_FACTOR_1;
        a = second >> 32 ^ b ^ low_key, b = second, c = first >> 32 ^ d ^ high_key, d = first;
        low_key += SAMPLE_PHILOX_STEP_0, high_key += SAMPLE_PHILOX_STEP_1;
    }
    return u64(b) << 32 | a;
}

DEVICE int first_in_rank(const Logits& logits) {
    u64 best = 0;
    logits.each_run([&](const float (&run)[RUN], int first) {
#pragma unroll
        for (int i = 0; i < RUN; ++i) best = larger(best, rank_of(run[i], first + i));
    });
    return LAST_ID - (reduce_row(best, Largest{}) & LAST_ID);
}

DEVICE int draw(const Arguments& a, const Logits& logits, float top) {
    constexpr int RANK_BITS = VALUE_BITS + ID_BITS;
    u64 lowest = 0;  // Of the ranks that are kept.
    const auto weight = [&](float logit, int id) {
        const float z = fmaxf((logit - top) * __uint_as_float(a.factor_bits), SAMPLE_LEAST_POWER);
        return rank_of(logit, id) < lowest ? 0 : __float2uint_rn(exact_exp2(z) * SAMPLE_UNIT);
    };
    const auto total_weight = [&] {
        u64 total = 0;
        logits.each_run([&](const float (&run)[RUN], int first) {
#pragma unroll
            for (int i = 0; i < RUN; ++i) total += weight(run[i], first + i);
        });
        return reduce_row(total, Plus{});
    };
    if (a.top_k < a.size)
        lowest = search<RANK_BITS>(logits, a.top_k,
                                   [](float logit, int id) { return Item{rank_of(logit, id), 1}; });
    if (a.share >> SAMPLE_SHARE_BITS == 0) {
        const u64 needed = __umul64hi(total_weight(), u64(a.share) << (64 - SAMPLE_SHARE_BITS));
        lowest = search<RANK_BITS>(logits, larger(needed, 1ull), [&](float logit, int id) {
            return Item{rank_of(logit, id), weight(logit, id)};
        });
    }
    const u64 r = __umul64hi(philox(a.seeds[own_row()], a.positions[own_row()]), total_weight());
    return LAST_ID - search<ID_BITS>(logits, r + 1, [&](float logit, int id) {
               return Item{LAST_ID - id, weight(logit, id)};
           });
}

extern "C" __global__ void CLUSTERED __launch_bounds__(THREADS) sample(const Arguments a) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    const Logits logits(a.logits, a.size);
    const float top = flush(logits.top());
    const int token = !is_finite(top) ? -1
                      : a.factor_bits ? draw(a, logits, top)
                                      : first_in_rank(logits);
    if (thread_in_row() == 0) a.out[own_row()] = token;
}
