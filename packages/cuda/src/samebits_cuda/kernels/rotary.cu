// rotary. A thread gives the same RUN neighbouring elements of HEADS heads, which share their
// angles, and reads their partners as well. RUN divides the pairs and the head, and HEADS divides
// the heads.
#include "functions.cuh"

struct Arguments {
    const u8* x;
    const int* positions;
    const u8* table;
    u8* out;
    i64 tokens, heads, head_size, token_stride, table_rows, pairs;
};

constexpr int ANGLES = INTERLEAVED ? ceil_div(RUN, 2) : RUN;

DEVICE float factor(float value) { return floored(value, ROTARY_FACTOR_FLOOR); }

extern "C" __global__ void __launch_bounds__(THREADS) rotary(const Arguments a) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    const i64 group = quotient(thread_index(), a.head_size / RUN),
              token = quotient(group, a.heads / HEADS);
    if (token >= a.tokens) return;
    const i64 column = thread_index() * RUN - group * a.head_size, position = a.positions[token];
    const i64 in_token = (group * HEADS - token * a.heads) * a.head_size + column;
    const bool inside = position >= 0 && position < a.table_rows,
               turns = inside && column < 2 * a.pairs;
    const bool second = INTERLEAVED ? column % 2 : column >= a.pairs;
    const i64 apart = !turns ? 0 : (INTERLEAVED ? 1 : a.pairs) * (second ? -1 : 1);

    float own[HEADS][RUN], partners[HEADS][RUN], angles[2 * ANGLES] = {};
#pragma unroll
    for (int head = 0; head < HEADS; ++head) {
        const u8* x = a.x + (token * a.token_stride + in_token + head * a.head_size) * sizeof(X);
        load_run<X>(own[head], x, RUN);
        if (!INTERLEAVED || RUN == 1) load_run<X>(partners[head], x + apart * i64(sizeof(X)), RUN);
#pragma unroll
        for (int i = 0; i < RUN && INTERLEAVED && RUN > 1; ++i)
            partners[head][i] = own[head][i ^ 1];
    }
    const i64 pair = INTERLEAVED ? column / 2 : column - second * a.pairs;
    if (turns) load_run<float>(angles, a.table + (position * a.pairs + pair) * 8, 2 * ANGLES);

#pragma unroll
    for (int head = 0; head < HEADS; ++head) {
#pragma unroll
        for (int i = 0; i < RUN; ++i) {
            const int angle = INTERLEAVED ? i / 2 : i;
            const float sine =
                factor(angles[2 * angle + 1]) * (second || (INTERLEAVED && i % 2) ? 1.0f : -1.0f);
            const float turned =
                factor(own[head][i]) * factor(angles[2 * angle]) + factor(partners[head][i]) * sine;
            own[head][i] = turns ? turned : inside ? flush(own[head][i]) : __uint_as_float(NAN_F32);
        }
        store_run<X>(a.out + ((token * a.heads + head) * a.head_size + in_token) * sizeof(X),
                     own[head], RUN);
    }
}
