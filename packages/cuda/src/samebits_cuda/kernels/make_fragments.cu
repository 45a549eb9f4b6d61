// Quantizes x into fragments (fragments.cuh). A thread takes X_RUN columns of one token.
#include "activations.cuh"
#include "fragments.cuh"

struct Arguments {
    const u8* x;
    Fragment* fragments;
    i64 m, k, tokens;  // With the padding of the last tile.
};

extern "C" __global__ void __launch_bounds__(THREADS) make_fragments(const Arguments a) {
    let_next_kernel_start();  // The matmul that follows can fetch its weights meanwhile.
    wait_for_previous_kernel();
    const i64 steps = fragment_steps(a.k), row_runs = steps * (STEP_ELEMS / X_RUN);
    const i64 token = quotient(thread_index(), row_runs);
    const u32 first = (thread_index() - token * row_runs) * X_RUN, g = token % TILE_TOKENS;
    const QuantizedRun run = quantize_run<X>(load_floats<X>(a.x, a.m, a.k, token, first));
    if (token >= a.tokens) return;

    Fragment& fragment = a.fragments[token / TILE_TOKENS * steps + first / STEP_ELEMS];
#pragma unroll
    for (int i = 0; i < X_RUN / OCTET; ++i) {
        const int column = first % K_TILE_ELEMS + i * OCTET;
        auto& lane = fragment.codes[first % STEP_ELEMS / K_TILE_ELEMS][4 * g + quarter_of(column)];
        ((Chunk<OCTET>*)&lane)[dot_of(column)] = {run.codes.word[2 * i], run.codes.word[2 * i + 1]};
    }
    if (first % X_BLOCK_ELEMS > 0) return;
    const int slot = first % STEP_ELEMS / X_BLOCK_ELEMS * 2 + g % 2;
    fragment.factors[0][g / 2].word[slot] =
        __float_as_uint(first < a.k ? read_factor(run.scale) : 0.0f);
    if constexpr (Minimum::present)
        fragment.factors[Minimum::present][g / 2].word[slot] =
            __float_as_uint(read_factor(run.sum));
}
