// attention.score and attention.tile, by a warp, for 16 rows and one tile of keys.
//
// Operands go from the cache straight into fragments, 16 bytes at a time. An MMA does not care in
// which order its columns come, so lane 4g + t has, for rows g and g + 8, elements 16t to 16t + 15
// of each 64 of a head, and likewise keys 16t to 16t + 15 of each 64. Those keys lie on one page.
#pragma once
#include "sequences.cuh"

constexpr int RUN = 16, HEAD_RUNS = ceil_div(HEAD, 4 * RUN), KEY_RUNS = TILE_KEYS / (4 * RUN);

// The same as mma_16x8x32 on any card. With UNSIGNED, the bytes of `a` are.
template <bool UNSIGNED>
DEVICE void multiply(int (&sums)[4], const u32 (&a)[4], const Chunk<RUN>& run, int dot) {
    const u32 b[2] = {run.word[2 * dot], run.word[2 * dot + 1]};
    if constexpr (TENSOR_CORES)
        return UNSIGNED ? mma_16x8x32_unsigned(sums, a, b) : mma_16x8x32(sums, a, b);
#pragma unroll 1
    for (int t = 0; t < 4 && !TENSOR_CORES; ++t) {
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            const u32 left = __shfl_sync(ALL_LANES, a[i / 2], threadIdx.x % WARP / 4 * 4 + t);
            const u32 right = __shfl_sync(ALL_LANES, b[i / 4], threadIdx.x % 4 * 8 + i % 2 * 4 + t);
            sums[i % 4] =
                UNSIGNED ? dot4_unsigned(left, right, sums[i % 4]) : dot4(left, right, sums[i % 4]);
        }
    }
}

struct Queries {
    u32 high[2 * HEAD_RUNS][4], low[2 * HEAD_RUNS][4];  // The left operand of each dot.
    float dq[2];
    bool finite[2];

    DEVICE void load(const u8* head, int half, float score_factor) {
        float x[HEAD_RUNS * RUN];
#pragma unroll
        for (int run = 0; run < HEAD_RUNS; ++run) {
            const int column = (4 * run + threadIdx.x % 4) * RUN;
            load_run<X>((float (&)[RUN])x[run * RUN], head + column * sizeof(X), HEAD - column);
        }
        const Quantizer quantizer = Quantizer::of<4>(x);
        finite[half] = quantizer.counts_as_finite();
        dq[half] = floored(quantizer.step * score_factor, PAGED_ATTENTION_FACTOR_FLOOR);
#pragma unroll
        for (int i = 0; i < 4 * HEAD_RUNS; ++i)
            quantizer.split(high[i / 2][i % 2 * 2 + half], low[i / 2][i % 2 * 2 + half], x + 4 * i);
    }
};

// Sixteen keys from `position` on (attention.pages). Those that are missing read as zeros.
struct KeyRun {
    int slot, page_number;
    Page<const u8> page;

    DEVICE static int find(const Arguments& a, int sequence, int index) {
        const int* row = a.page_table + sequence * a.table_width;
        const i64 page = a.consecutive           ? i64(row[0]) + index
                         : index < a.table_width ? row[index]
                                                 : -1;
        return page >= 0 && page < a.pages ? page : -1;
    }
    DEVICE KeyRun(const Arguments& a, int sequence, int head, u32 position)
        : slot(position % PAGE),
          page_number(find(a, sequence, position / PAGE)),
          page(a.cache, page_number, a.key_heads, head) {}

    template <int BYTES> DEVICE Chunk<BYTES> load(const u8* at, bool wanted = true) const {
        return page_number >= 0 && wanted ? *(const Chunk<BYTES>*)at : Chunk<BYTES>{};
    }
};

struct Tile {
    const Arguments& a;
    int sequence, head, first_position;
    u32 high[2 * KEY_RUNS][4], low[2 * KEY_RUNS][4];  // The bytes of the weights of the values.
    TileTerms terms[2];

    DEVICE KeyRun run_of(int run, int quarter) const {
        return KeyRun(a, sequence, head, first_position + (4 * run + quarter) * RUN);
    }

    DEVICE void score(float (&s)[2][KEY_RUNS * RUN], const Queries& q,
                      const Span (&spans)[2]) const {
        const int g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
#pragma unroll
        for (int run = 0; run < KEY_RUNS; ++run) {
            // Column 2t + i of the j-th product must be key 2j + i of lane t's run.
            const KeyRun loaded = run_of(run, g / 2), own = run_of(run, t);
            const auto dk = own.load<4 * RUN>(own.page.dk(own.slot));
#pragma unroll
            for (int j = 0; j < RUN / 2; ++j) {
                int main[4] = {}, cross[4] = {};
#pragma unroll
                for (int part = 0; part < HEAD_RUNS; ++part) {
                    const int slot = loaded.slot + 2 * j + g % 2, column = (4 * part + t) * RUN;
                    const auto kh =
                        loaded.load<RUN>(loaded.page.key(0, slot) + column, column < HEAD);
                    const auto kl =
                        loaded.load<RUN>(loaded.page.key(1, slot) + column, column < HEAD);
#pragma unroll
                    for (int dot = 0; dot < 2; ++dot) {
                        multiply<false>(main, q.high[2 * part + dot], kh, dot);
                        multiply<false>(cross, q.high[2 * part + dot], kl, dot);
                        multiply<false>(cross, q.low[2 * part + dot], kh, dot);
                    }
                }
#pragma unroll
                for (int i = 0; i < 4; ++i) {
                    const int half = i / 2, key = 2 * j + i % 2,
                              position = first_position + (4 * run + t) * RUN + key;
                    const float value =
                        (float(main[i] + (cross[i] >> 8)) * __uint_as_float(dk.word[key])) *
                        q.dq[half];
                    s[half][run * RUN + key] =
                        position >= spans[half].first && position <= spans[half].last
                            ? value
                            : MINUS_INFINITY;
                }
            }
        }
    }

    // From the scores, which become u. No visible score is infinite.
    DEVICE void weigh(float (&s)[KEY_RUNS * RUN], int half) {
        float m = MINUS_INFINITY;
#pragma unroll
        for (int i = 0; i < KEY_RUNS * RUN; ++i) m = fmaxf(m, s[i]);
        m = ceilf(reduce<4>(m, [](float x, float y) { return fmaxf(x, y); }));
        int l = 0;
        u32 most = 0;
#pragma unroll
        for (int run = 0; run < KEY_RUNS; ++run) {
            const KeyRun own = run_of(run, threadIdx.x % 4);
            const auto dv = own.load<4 * RUN>(own.page.dv(own.slot));
#pragma unroll
            for (int i = 0; i < RUN; ++i) {
                float& each = s[run * RUN + i];
                const bool visible = each > MINUS_INFINITY;
                const float p = power_of_two(
                    fmaxf(each - m, PAGED_ATTENTION_LEAST_POWER), PAGED_ATTENTION_POLYNOMIAL_0,
                    PAGED_ATTENTION_POLYNOMIAL_1, PAGED_ATTENTION_POLYNOMIAL_2, 1.0f);
                // An unseen key has the least p, which rounds to 0 here.
                l += nearest_integer(p * PAGED_ATTENTION_SUM_UNIT);
                each = visible ? p * __uint_as_float(own.page_number < 0 ? NAN_F32 : dv.word[i])
                               : 0.0f;
                most = larger(most, __float_as_uint(each));
            }
        }
        most = reduce<4>(most, [](u32 x, u32 y) { return larger(x, y); });
        const float top = __uint_as_float(most < EXPONENT ? most & EXPONENT : NAN_F32);
        terms[half] = {m, float(reduce<4>(l, [](int x, int y) { return x + y; })), top};
        const float scale = most ? PAGED_ATTENTION_WEIGHT_UNIT / top : 0.0f;
#pragma unroll
        for (int i = 0; i < 4 * KEY_RUNS; ++i) {
            u32 words[4];
#pragma unroll
            for (int j = 0; j < 4; ++j) words[j] = __float_as_uint(s[4 * i + j] * scale + ROUNDER);
            const u32 first = pick_bytes(words[0], words[1], 0x5140),
                      second = pick_bytes(words[2], words[3], 0x5140);
            low[i / 2][i % 2 * 2 + half] = pick_bytes(first, second, 0x5410);
            high[i / 2][i % 2 * 2 + half] = pick_bytes(first, second, 0x7632);
        }
    }

    // `visit` gets the pv of elements 8j + 2t and 8j + 2t + 1, for either row.
    template <class Visit> DEVICE void each_pv(Visit visit) const {
        static_assert(KEY_RUNS == 2);
        const KeyRun runs[KEY_RUNS] = {run_of(0, threadIdx.x % 4), run_of(1, threadIdx.x % 4)};
#pragma unroll
        for (int j = 0; j < HEAD / 8; ++j) {
            int of_high[4] = {}, of_low[4] = {128, 128, 128, 128};
#pragma unroll
            for (int run = 0; run < KEY_RUNS; ++run) {
                const auto v = runs[run].load<RUN>(
                    runs[run].page.value(8 * j + threadIdx.x % WARP / 4, runs[run].slot));
#pragma unroll
                for (int dot = 0; dot < 2; ++dot) {
                    multiply<true>(of_high, high[2 * run + dot], v, dot);
                    multiply<true>(of_low, low[2 * run + dot], v, dot);
                }
            }
#pragma unroll
            for (int i = 0; i < 4; ++i)
                visit(i / 2, 2 * j + i % 2, float(of_high[i] + (of_low[i] >> 8)));
        }
    }
};
