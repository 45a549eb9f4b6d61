// rotary. A thread gives RUN neighbouring elements of a head, and reads their partners as well. RUN
// divides the pairs and the head.
#include "functions.cuh"

struct Arguments {
    const u8* x;
    const int* positions;
    const u8* table;
    u8* out;
    i64 tokens, heads, head_size, token_stride, table_rows, pairs;
};

extern "C" __global__ void __launch_bounds__(THREADS) rotary(const Arguments a) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    const i64 first = thread_index() * RUN, token = quotient(first, a.heads * a.head_size);
    if (token >= a.tokens) return;
    const i64 in_token = first - token * a.heads * a.head_size;
    const i64 column = in_token - quotient(in_token, a.head_size) * a.head_size;
    const u8* x = a.x + (token * a.token_stride + in_token) * sizeof(X);
    const i64 position = a.positions[token];
    const bool inside = position >= 0 && position < a.table_rows;
    float own[RUN], partners[RUN];
    load_run<X>(own, x, RUN);
    if (inside && column < 2 * a.pairs) {
        constexpr int TURNS = INTERLEAVED ? ceil_div(RUN, 2) : RUN;
        const bool second = INTERLEAVED ? column % 2 : column >= a.pairs;
        const i64 pair = INTERLEAVED ? column / 2 : column - second * a.pairs,
                  apart = INTERLEAVED ? 1 : a.pairs;
        float turns[2 * TURNS];
        load_run<float>(turns, a.table + (position * a.pairs + pair) * 8, 2 * TURNS);
        if constexpr (INTERLEAVED && RUN > 1) {
#pragma unroll
            for (int i = 0; i < RUN; ++i) partners[i] = own[i ^ 1];
        } else {
            load_run<X>(partners, x + (second ? -apart : apart) * i64(sizeof(X)), RUN);
        }
#pragma unroll
        for (int i = 0; i < RUN; ++i) {
            const auto read = [](float factor) { return floored(factor, ROTARY_FACTOR_FLOOR); };
            const int turn = INTERLEAVED ? i / 2 : i;
            const float along = read(own[i]) * read(turns[2 * turn]);
            const float across = read(partners[i]) * read(turns[2 * turn + 1]);
            own[i] = second || (INTERLEAVED && i % 2) ? along + across : along - across;
        }
    }
#pragma unroll
    for (int i = 0; i < RUN; ++i) own[i] = inside ? flush(own[i]) : __uint_as_float(NAN_F32);
    store_run<X>(a.out + first * sizeof(X), own, RUN);
}
