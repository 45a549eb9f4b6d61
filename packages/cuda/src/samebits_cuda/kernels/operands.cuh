// A lane's share of the matmul's operands for one step of K, as they come from memory.
//
// A step is one slab, or two where a block spans two. Loading is kept apart from using, so that the
// kernel can ask for the next step while it works on this one.
#pragma once
#include "dots.cuh"
#include "product.cuh"

constexpr int STEP_ELEMS = larger(SLAB_ELEMS, X_BLOCK_ELEMS), STEP_SLABS = STEP_ELEMS / SLAB_ELEMS;
constexpr int STEP_DOTS = 2 * STEP_SLABS, STEP_TERMS = SMALL_BLOCKS ? 2 : 1;
constexpr int TILE_TOKENS = 8;
static_assert(WHOLE_ROW || SUB_BLOCK_ELEMS % larger(X_BLOCK_ELEMS, 1) == 0);

// The values of field F in one step, for rows g and g + 8.
template <class F> struct StepValues {
    static constexpr int BITS = 8 * sizeof(typename F::Value), BYTES = 2 * SLAB_VALUES<F> * BITS / 8;
    Chunk<BYTES> chunk;

    // `tile` and `tiles` come apart so that `tile`, a constant, folds into the instruction.
    DEVICE void load(const u8* buffer, u32 column, u32 first_tile, u32 tiles, int tile) {
        if constexpr (F::present && !WHOLE_ROW) {
            const u64 row = u64(column / (F::elems * SLAB_VALUES<F>)) * tiles + first_tile;
            const u8* from = buffer + (row * HALF_TILE + threadIdx.x % WARP / 4) * BYTES;
            from += tile * HALF_TILE * BYTES;
            if constexpr (BYTES == 2) chunk.word[0] = *(const u16*)from;
            if constexpr (BYTES != 2) chunk = *(const Chunk<BYTES>*)from;
        }
    }

    DEVICE u32 get(int term, int half) const {
        return F::present ? chunk.template get<BITS>(term % SLAB_VALUES<F> * 2 + half) : 0;
    }
};

struct WeightStep {
    static constexpr int LOADS = STEP_SLABS * TILE_SLAB_BYTES / (16 * WARP);
    u32 codes[LOADS][4];
    StepValues<Scale> scale;
    StepValues<SubScale> sub_scale;
    StepValues<Minimum> minimum;
    StepValues<SubMinimum> sub_minimum;
    StepValues<ZeroPoint> zero_point;

    DEVICE void load(const Arguments& a, u32 column, u32 first_tile, u32 tiles, int tile) {
        constexpr int SLAB_LOADS = LOADS / STEP_SLABS;
#pragma unroll
        for (int i = 0; i < LOADS; ++i) {
            // A step's second slab may lie past K. Its first then stands in, to meet zeros of x.
            const u32 second = i / SLAB_LOADS && column + SLAB_ELEMS < a.k;
            const u64 slab = u64(column / SLAB_ELEMS + second) * tiles + first_tile;
            const u8* from = a.weight.code + slab * TILE_SLAB_BYTES + threadIdx.x % WARP * 16;
            load_once(codes[i], from + tile * TILE_SLAB_BYTES + i % SLAB_LOADS * 16 * WARP);
        }
        scale.load(a.weight.scale, column, first_tile, tiles, tile);
        sub_scale.load(a.weight.sub_scale, column, first_tile, tiles, tile);
        minimum.load(a.weight.minimum, column, first_tile, tiles, tile);
        sub_minimum.load(a.weight.sub_minimum, column, first_tile, tiles, tile);
        zero_point.load(a.weight.zero_point, column, first_tile, tiles, tile);
    }

    DEVICE void unpack(WeightOctets& octets, int dot) const {
        if constexpr (NIBBLES) {
            unpack_octet(codes[dot / 2][dot % 2 * 2], octets[0], octets[2]);
            unpack_octet(codes[dot / 2][dot % 2 * 2 + 1], octets[1], octets[3]);
        } else {
#pragma unroll
            for (int i = 0; i < 4; ++i) octets[i] = codes[dot][i];
        }
    }
};

// For 8 tokens. Lane 4g + t has the codes of token g, and its scale and sum in term t % STEP_TERMS.
struct TokenStep {
    Chunk<OCTET> octets[STEP_DOTS];
    float scale, sum;

    // X_WHOLE says that x is aligned and that K is whole steps, so that nothing needs a mask.
    DEVICE void load(const Arguments& a, u32 column, i64 token) {
        const int t = threadIdx.x % 4;
        const i64 blocks = WHOLE_ROW ? 1 : ceil_div(a.k, larger(X_BLOCK_ELEMS, 1));
        const u8* row = a.x.code + token * (WHOLE_ROW ? a.k : blocks * X_BLOCK_ELEMS);
#pragma unroll
        for (int dot = 0; dot < STEP_DOTS; ++dot) {
            const int offset = dot / 2 * SLAB_ELEMS + octet_column(dot % 2, t);
            const u8* from = row + column + offset;
            if constexpr (!X_WHOLE) {
                octets[dot] = load_chunk<OCTET>(from, valid_items(i64(column) + offset, a.k, OCTET));
            } else if constexpr (SMALL_BLOCKS) {
                octets[dot] = *(const Chunk<OCTET>*)from;
            } else if (dot % 2 == 0) {
                const auto both = *(const Chunk<2 * OCTET>*)from;
                octets[dot] = {both.word[0], both.word[1]};
                octets[dot + 1] = {both.word[2], both.word[3]};
            }
        }
        if constexpr (!WHOLE_ROW) {
            const u32 block = column / larger(X_BLOCK_ELEMS, 1) + t % STEP_TERMS;
            const bool exists = X_WHOLE || block < blocks;
            scale = exists ? ((const float*)a.x.scale + token * blocks)[block] : MATMUL_FILL;
            if constexpr (Minimum::present) {
                sum = exists ? ((const float*)a.x.sum + token * blocks)[block] : MATMUL_FILL;
            }
        }
    }
};

// The same step, as the lane's sums need it: for tokens 2t and 2t + 1.
struct Tokens {
    TokenOctets octets[STEP_DOTS];
    float dx[STEP_TERMS][2], sum[STEP_TERMS][2];
    int code_sum[STEP_TERMS][4];

    DEVICE void set(const TokenStep& step) {
#pragma unroll
        for (int dot = 0; dot < STEP_DOTS; ++dot) {
            octets[dot].set(step.octets[dot].word[0], step.octets[dot].word[1]);
        }
#pragma unroll
        for (int i = 0; i < 2 * STEP_TERMS && !WHOLE_ROW; ++i) {
            const int term = i / 2, lane = 4 * (threadIdx.x % 4 * 2 + i % 2) + term;
            dx[term][i % 2] = __shfl_sync(ALL_LANES, read_factor(step.scale), lane);
            if constexpr (Minimum::present) {
                sum[term][i % 2] = __shfl_sync(ALL_LANES, read_factor(step.sum), lane);
            }
        }
        if constexpr (ZeroPoint::present) {
            // The sum of x's codes, as a product with ones. A zero point then costs one integer
            // multiply-add per term, not a subtraction per code.
            constexpr u32 ONES = 0x01010101;
            const WeightOctets ones = {ONES, ONES, ONES, ONES};
#pragma unroll
            for (int i = 0; i < 4 * STEP_TERMS; ++i) code_sum[i / 4][i % 4] = 0;
#pragma unroll
            for (int dot = 0; dot < STEP_DOTS; ++dot) {
                add_dots(code_sum[dot * STEP_TERMS / STEP_DOTS], ones, octets[dot]);
            }
        }
    }
};
