// quantize, for the formats whose block is a fixed number of consecutive elements.
//
// A thread takes RUN consecutive elements, and the threads of a block reduce among themselves.
#include "encoders.cuh"

struct Arguments {
    Matrix x;
    Buffers planes;
    i64 line_blocks, line_codes;
};

constexpr int BLOCK_THREADS = BLOCK_ELEMS / RUN;
static_assert(ROW_THREADS % BLOCK_THREADS == 0);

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
    store_staged<BYTES>(a.planes.code, records, a.x.lines * a.line_blocks * Scale::record_bytes);
}

struct Position {
    i64 line, first;
};

DEVICE Position own_position(const Arguments& a) {
    if constexpr (ROWS > 1) {
        // Neighbouring thread blocks go down the columns, so that together they read whole ones.
        const u32 row_tiles = ceil_div(a.x.lines, ROWS), column_tile = blockIdx.x / row_tiles;
        return {i64(blockIdx.x - column_tile * row_tiles) * ROWS + threadIdx.x / ROW_THREADS,
                i64(column_tile) * TILE_ELEMS + threadIdx.x % ROW_THREADS * RUN};
    }
    if constexpr (ONE_LINE) return {0, thread_index() * RUN};
    const i64 line_runs = a.line_blocks * BLOCK_THREADS, line = quotient(thread_index(), line_runs);
    return {line, (thread_index() - line * line_runs) * RUN};
}

extern "C" __global__ void __launch_bounds__(THREADS) quantize_blocks(const Arguments a) {
    let_next_kernel_start();  // The matmul that follows can fetch its weights meanwhile.
    wait_for_previous_kernel();
    const Position at = own_position(a);
    const i64 line = at.line, first = at.first;
    float x[RUN];
    const int valid = load_run(x, a.x, line, first, a.x.lines);

    // The range's two ends give its amax.
    float low = 0.0f, high = FAMILY == Family::range ? 0.0f : largest_magnitude(x);
    if constexpr (FAMILY == Family::range) {
#pragma unroll
        for (int i = 0; i < RUN; ++i) low = fminf(low, x[i]), high = larger_or_nan(high, x[i]);
        low = reduce<BLOCK_THREADS>(low, [](float p, float q) { return fminf(p, q); });
    }
    high = reduce_amax<BLOCK_THREADS>(high);
    const float amax = FAMILY == Family::range ? larger_or_nan(high, -low) : high;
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
        if (SYMMETRIC_RANGE) low = -amax, high = amax;
        scale = is_zero ? 0.0f : as_stored((high - low) / LARGEST_CODE);
        is_zero = scale == 0.0f;
        zero_block_code = ZERO_BLOCK_CODE;
        zero_point = SYMMETRIC_RANGE ? ZERO_BLOCK_CODE
                                     : smaller(nearest_integer(fabsf(low) / scale), LARGEST_CODE);
        encode_range(codes, x, scale, zero_point);
    }

    const bool finite = is_finite(amax) && is_finite(as_stored(scale));
    if (!finite || is_zero || (valid < RUN && (PADDED || !ALIGNED))) {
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
        sum = reduce<BLOCK_THREADS>(sum, Plus{});
    }

    const i64 block = line * a.line_blocks + u64(first) / BLOCK_ELEMS;
    const bool exists = line < a.x.lines && u64(first) / BLOCK_ELEMS < a.line_blocks;
    if constexpr (ROWS == 1 && Scale::packed) {
        store_records(a, codes, scale_bits(scale));
        return;
    }
    if (exists) {
        store_codes(a.planes.code, line * a.line_codes + first, codes, PADDED ? RUN : valid);
    }
    if (!exists || u64(first) % BLOCK_ELEMS > 0) return;
    store_field<Scale>(a.planes.scale, block, scale_bits(scale));
    if constexpr (Sum::present) store_field<Sum>(a.planes.sum, block, downcast<float>(scale * sum));
    if constexpr (ZeroPoint::present)
        store_field<ZeroPoint>(a.planes.zero_point, block, zero_point);
}
