// quantize, for the formats whose block is a fixed number of consecutive elements.
//
// A thread takes RUN consecutive elements, and the threads of a block reduce among themselves. For
// a transposed x, neighbouring threads take ROWS neighbouring rows, so that loads are coalesced.
#include "encoders.cuh"

struct Arguments {
    Matrix x;
    Buffers planes;
    i64 line_blocks, line_codes;
};

constexpr int BLOCK_THREADS = BLOCK_ELEMS / RUN;
static_assert(THREADS % (BLOCK_THREADS * ROWS) == 0);

// Where a block is one record of a scale and codes, as in ggml, the codes are badly aligned. The
// thread block's records are adjacent, though, so it builds them in shared memory and stores them
// wide.
DEVICE void store_records(const Arguments& a, const int (&codes)[RUN], u32 scale) {
    static_assert(!Scale::packed ||
                  (!Sum::present && !ZeroPoint::present && Scale::record_values == 1));
    constexpr int BYTES = THREADS / BLOCK_THREADS * Scale::record_bytes;
    __shared__ Chunk<16> records[larger(ceil_div(BYTES, 16), 1)];
    store_codes((u8*)records, threadIdx.x * RUN, codes, RUN);
    if (threadIdx.x % BLOCK_THREADS == 0)
        store_field<Scale>((u8*)records, threadIdx.x / BLOCK_THREADS, scale);
    __syncthreads();
    const i64 start = i64(blockIdx.x) * BYTES;
    const int bytes = valid_items(start, a.x.lines * a.line_blocks * Scale::record_bytes, BYTES);
    for (int at = 16 * threadIdx.x; at < bytes; at += 16 * THREADS) {
        store_chunk(a.planes.code + start + at, records[at / 16], bytes - at);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) quantize_blocks(const Arguments a) {
    let_next_kernel_start();  // The matmul that follows can fetch its weights meanwhile.
    wait_for_previous_kernel();
    const i64 run = u64(thread_index()) / ROWS, line_runs = a.line_blocks * BLOCK_THREADS;
    const i64 row_group = ROWS == 1 && a.x.lines == 1 ? run >= line_runs : quotient(run, line_runs);
    const i64 line = row_group * ROWS + threadIdx.x % ROWS;
    const i64 first = (run - row_group * line_runs) * RUN;
    float x[RUN];
    const int valid = load_run(x, a.x, line, first);

    const float amax = reduce_amax<BLOCK_THREADS, ROWS>(largest_magnitude(x));
    bool is_zero = amax < BLOCK_FLOOR;
    int codes[RUN], zero_point = 0, zero_block_code = ZERO_CODE;
    float scale;
    if constexpr (FAMILY == Family::codebook) {
        scale = is_zero ? 0.0f : amax;
        encode_codebook(codes, x, amax);
    } else if constexpr (FAMILY == Family::nearest) {
        scale = is_zero ? 0.0f : amax;
        encode_nearest(codes, x, amax);
    } else if constexpr (FAMILY == Family::minifloat) {
        scale = minifloat_scale(amax);
        encode_minifloat(codes, x, scale);
    } else if constexpr (FAMILY == Family::symmetric) {
        scale = symmetric_scale(amax);
        encode_symmetric(codes, x, amax);
    } else {
        float low = 0.0f, high = 0.0f;
#pragma unroll
        for (int i = 0; i < RUN; ++i) low = fminf(low, x[i]), high = fmaxf(high, x[i]);
        low = reduce<BLOCK_THREADS, ROWS>(low, [](float p, float q) { return fminf(p, q); });
        high = reduce<BLOCK_THREADS, ROWS>(high, [](float p, float q) { return fmaxf(p, q); });
        scale = is_zero ? 0.0f : as_stored((high - low) / LARGEST_CODE);
        is_zero = scale == 0.0f;
        zero_block_code = ZERO_BLOCK_CODE;
        zero_point = smaller(nearest_integer(fabsf(low) / scale), LARGEST_CODE);
        encode_range(codes, x, scale, zero_point);
    }

    const bool finite = is_finite(amax) && is_finite(as_stored(scale));
    if (!finite || is_zero || valid < RUN) {
        if (!finite) scale = __uint_as_float(NAN_F32);
        const int special = finite ? zero_block_code : 0;
        if (!finite || is_zero) zero_point = special;
#pragma unroll
        for (int i = 0; i < RUN; ++i) {
            codes[i] = i >= valid ? ZERO_CODE : !finite || is_zero ? special : codes[i];
        }
    }
    int sum = 0;
    if constexpr (Sum::present) {
#pragma unroll
        for (int i = 0; i < RUN; ++i) sum += codes[i];
        sum = reduce<BLOCK_THREADS, ROWS>(sum, [](int p, int q) { return p + q; });
    }

    const i64 block = line * a.line_blocks + u64(first) / BLOCK_ELEMS;
    const bool leads_block = line < a.x.lines && u64(first) % BLOCK_ELEMS == 0;
    if constexpr (ROWS == 1 && Scale::packed) {
        store_records(a, codes, scale_bits(scale));
        return;
    }
    if (line < a.x.lines) {
        store_codes(a.planes.code, line * a.line_codes + first, codes, PADDED ? RUN : valid);
    }
    if (!leads_block) return;
    store_field<Scale>(a.planes.scale, block, scale_bits(scale));
    if constexpr (Sum::present) store_field<Sum>(a.planes.sum, block, narrow<float>(scale * sum));
    if constexpr (ZeroPoint::present)
        store_field<ZeroPoint>(a.planes.zero_point, block, zero_point);
}
