// The folded matmul, for few tokens, and for any number on GPUs without int8 tensor cores.
//
// A thread block takes ROW_TILES tiles of rows and TOKENS tokens or, if GROUPED, one pair of a
// token and an expert. Its warps take K tiles in turn, and their integer sums meet in shared
// memory. Each warp keeps a ring of STAGES stages of STAGE_TILES tiles, and one more stage folded
// in its registers. It fills both while the kernel ahead is still folding x.
#include "folded_result.cuh"
#include "folded_tile.cuh"
#include "folded_token.cuh"

constexpr int WARPS = THREADS / WARP, ROWS = ROW_TILES * TILE_ROWS;
constexpr int STAGE_BYTES = STAGE_TILES * TILE_BYTES, TURN_STAGES = ROW_TILES / STAGE_TILES;
// Copies are quickest by whole lines of the cache. So a stage starts as far into a line of shared
// memory as it does into one of the weight.
constexpr int LINE = 128, MOST_SKEW = LINE - smaller(TILE_BYTES & -TILE_BYTES, LINE);
constexpr int STAGE_PITCH = ceil_div(STAGE_BYTES + MOST_SKEW, LINE) * LINE;
static_assert(WARPS * TILE_BYTES % LINE == 0, "the skew is the same in every turn");

// A lane loads x for one token of each 8 on tensor cores, and for every token with dp4a.
constexpr int LOADED = TENSOR_CORES ? TOKENS / TILE_TOKENS : TOKENS;
constexpr int SUMMED = TENSOR_CORES ? 2 * LOADED : LOADED;

// Of the tokens whose sums the lane has.
DEVICE int summed_token(int i) {
    return TENSOR_CORES ? i / 2 * TILE_TOKENS + threadIdx.x % 4 * 2 + i % 2 : i;
}

// The lane's run of one block of x. Tokens past M repeat the last one.
struct Block {
    Chunk<RUN> codes[LOADED];
    int multipliers[SUMMED];

    DEVICE void load(const Arguments& a, i64 first_token, int tokens, u32 k_tile) {
        const i64 first = first_token * a.k_tiles + k_tile;
        const auto at = [&](int token) {
            return first + smaller(token, tokens - 1) * int(a.k_tiles);
        };
#pragma unroll
        for (int i = 0; i < LOADED; ++i) {
            const int token = TENSOR_CORES ? i * TILE_TOKENS + threadIdx.x % WARP / 4 : i;
            codes[i] = ((const Chunk<RUN>*)a.codes)[at(token) * DOTS + threadIdx.x % 4];
        }
#pragma unroll
        for (int i = 0; i < SUMMED; ++i) multipliers[i] = a.multipliers[at(summed_token(i))];
    }
    DEVICE auto& operand(int i, int dot) const { return ((const u32(*)[2])codes[i].word)[dot]; }
};

// The weights are w8 + 128, which saves a step for each word. So each dot starts at -128 times the
// sum of x's codes, and that serves all the tiles of rows.
struct Products {
    int start[LOADED][4] = {};

    DEVICE explicit Products(const Block& x) {
#pragma unroll
        for (int turn = 0; turn < LOADED * DOTS; ++turn) {
            const auto& b = x.operand(turn / DOTS, turn % DOTS);
            int (&own)[4] = start[turn / DOTS];
            if constexpr (TENSOR_CORES)
                mma_16x8x32(own, {SIGNS, SIGNS, SIGNS, SIGNS}, b);
            else
                own[0] = own[1] = dot4(SIGNS, b[0], dot4(SIGNS, b[1], own[0]));
        }
    }

    DEVICE void add(int (&totals)[SUMMED][2], const FoldedCodes& w, const Block& x) const {
#pragma unroll
        for (int i = 0; i < LOADED; ++i) {
            int dots[4] = {start[i][0], start[i][1], start[i][2], start[i][3]};
#pragma unroll
            for (int dot = 0; dot < DOTS; ++dot) {
                if constexpr (TENSOR_CORES) mma_16x8x32_unsigned(dots, w[dot], x.operand(i, dot));
#pragma unroll
                for (int j = 0; j < 4 && !TENSOR_CORES; ++j)
                    dots[j % 2] = dot4_unsigned(w[dot][j], x.operand(i, dot)[j / 2], dots[j % 2]);
            }
#pragma unroll
            for (int j = 0; j < (TENSOR_CORES ? 4 : 2); ++j) {
                const int token = TENSOR_CORES ? 2 * i + j % 2 : i;
                totals[token][TENSOR_CORES ? j / 2 : j] += x.multipliers[token] * dots[j];
            }
        }
    }
};

struct Shared {
    union {
        u8 rings[WARPS][STAGES][STAGE_PITCH];
        int sums[WARPS][TOKENS][ROWS + 4];  // The padding spreads a warp's stores over all banks.
    };
    RowTerms rows[ROWS];
    float steps[TOKENS];
    Chunk<X_RUN> codes[same<X, Absent> ? 1 : RUNS * THREADS];
    int multipliers[same<X, Absent> ? 1 : RUNS * THREADS / BLOCK_THREADS];
};
extern __shared__ __align__(128) u8 shared[];
static_assert(SHARED_BYTES >= sizeof(Shared) && ROWS <= THREADS);

// If X is a type, x is one token of floats. Each thread block then folds it into shared memory,
// which is quicker than waiting for another kernel. Either way, this gives the Dx of a token.
template <class T> DEVICE float wait_for_x(Arguments& a, Shared& memory, i64 token) {
    wait_for_previous_kernel();
    if constexpr (same<T, Absent>) {
        return a.steps[token];
    } else {
        Token folded;
        fold_token<T, 1>(folded, a.source, 0, a.k, a.k_tiles);
        write_planes(folded, (u8*)memory.codes, memory.multipliers, a.k_tiles);
        a.codes = (u8*)memory.codes, a.multipliers = memory.multipliers;
        return folded.step;
    }
}

// A grouped product has many short blocks, and two to a multiprocessor hide each other's waits.
extern "C" __global__ void __launch_bounds__(THREADS, GROUPED ? 2 : 1) folded_decode(Arguments a) {
    Shared& memory = *(Shared*)shared;
    const u32 warp = uniform_warp(), lane = threadIdx.x % WARP;
    // Blocks that share weights are neighbours. The last one moves back to end at the last tile.
    const u32 groups = GROUPED ? a.m : ceil_div(a.m, TOKENS), group = blockIdx.x % groups;
    const u32 first_tile = smaller(blockIdx.x / groups * ROW_TILES, a.row_tiles() - ROW_TILES);
    const i64 first_result = GROUPED ? group : i64(group) * TOKENS,
              first_row = i64(first_tile) * TILE_ROWS;
    const i64 first_token = GROUPED ? group / u32(a.pairs_per_token) : first_result;
    const int tokens = GROUPED ? 1 : valid_items(first_result, a.m, TOKENS);

    let_next_kernel_start();
    if (GROUPED) wait_for_previous_kernel();
    const u32 expert = GROUPED ? a.experts[group] : 0;
    const u32 k_tiles = GROUPED && expert >= a.expert_count ? 0 : a.k_tiles;
    const u64 turn_bytes = u64(u32(a.pitch)) * (WARPS * TILE_BYTES);
    const u8* source = a.tile(expert, warp, first_tile) + 16 * lane;
    const u32 first_start = (warp * u32(a.pitch) + first_tile) * TILE_BYTES;
    const auto skew_of = [&](int ahead) {
        return (first_start + ahead % TURN_STAGES * STAGE_BYTES) & MOST_SKEW;
    };
    // The warp's `ahead`-th stage from the start of this K tile's turn.
    const auto fetch = [&](u8* stage, u32 k_tile, int ahead) {
        // For a lane before the stage's start, `own` wraps around.
        const u32 skew = skew_of(ahead), own = 16 * lane - skew;
        const u8* from =
            source + ahead / TURN_STAGES * turn_bytes + ahead % TURN_STAGES * STAGE_BYTES - skew;
        if (k_tile + ahead / TURN_STAGES * WARPS < k_tiles) {
#pragma unroll
            for (int at = 0; at < STAGE_BYTES + MOST_SKEW; at += 16 * WARP)
                if ((at > 0 && at + 16 * WARP <= STAGE_BYTES) || own + at < STAGE_BYTES)
                    start_copy(stage + 16 * lane + at, from + at);
        }
        close_copy_group();
    };
    RowFactors factors = {};
    if (threadIdx.x < ROWS && k_tiles)
        factors = a.rows[u64(expert) * a.row_tiles() * TILE_ROWS + first_row + threadIdx.x];
#pragma unroll
    for (int ahead = 0; ahead < STAGES; ++ahead) fetch(memory.rings[warp][ahead], warp, ahead);
    float step = 0.0f;
    if constexpr (!same<X, Absent>) step = wait_for_x<X>(a, memory, 0);
    if (threadIdx.x < ROWS) memory.rows[threadIdx.x].factors.factor = factors.factor;
    __syncthreads();

    FoldedCodes ready[STAGE_TILES];
    u8 *const ring = memory.rings[warp][0], *stage = ring;
    const auto fold_stage = [&](u32 k_tile, int ahead) {
        wait_for_copies<STAGES - 1>();
        __syncwarp();
#pragma unroll
        for (int i = 0; i < STAGE_TILES; ++i) {
            const RowTerms* rows =
                memory.rows + (ahead % TURN_STAGES * STAGE_TILES + i) * TILE_ROWS + lane / 4;
            PackedTile(stage + skew_of(ahead) + i * TILE_BYTES)
                .fold(ready[i], {rows[0].factors.factor, rows[8].factors.factor});
        }
        __syncwarp();
        fetch(stage, k_tile, ahead + STAGES);
        stage = stage == ring + (STAGES - 1) * STAGE_PITCH ? ring : stage + STAGE_PITCH;
    };
    fold_stage(warp, 0);

    // The step and the row's terms are not needed before the end, so their loads are not waited
    // for.
    if constexpr (same<X, Absent>)
        step = wait_for_x<X>(a, memory, first_token + smaller(int(threadIdx.x), tokens - 1));
    Block next;
    if (warp < k_tiles) next.load(a, first_token, tokens, warp);
    const RowTerms own_row = row_terms(a, expert, first_row + smaller(int(threadIdx.x), ROWS - 1));

    int totals[ROW_TILES][SUMMED][2] = {};
#pragma unroll 1
    for (u32 k_tile = warp; k_tile < k_tiles; k_tile += WARPS, source += turn_bytes) {
        const Block x = next;
        const bool more = k_tile + WARPS < k_tiles;
        if (more) next.load(a, first_token, tokens, k_tile + WARPS);
        const Products products(x);
#pragma unroll
        for (int part = 0; part < TURN_STAGES; ++part) {
#pragma unroll
            for (int i = 0; i < STAGE_TILES; ++i)
                products.add(totals[part * STAGE_TILES + i], ready[i], x);
            if (part + 1 < TURN_STAGES || more) fold_stage(k_tile, part + 1);
        }
    }

    __syncthreads();
    if (threadIdx.x < ROWS) memory.rows[threadIdx.x] = own_row;
    if (threadIdx.x < TOKENS) memory.steps[threadIdx.x] = step;
#pragma unroll
    for (int i = 0; i < ROW_TILES * SUMMED * 2; ++i) {
        const int tile = i / (SUMMED * 2), token = i / 2 % SUMMED, half = i % 2;
        int total = totals[tile][token][half];
#pragma unroll
        for (int other = 1; other < 4 && !TENSOR_CORES; other *= 2)
            total += __shfl_xor_sync(ALL_LANES, total, other);
        if (TENSOR_CORES || lane % 4 == 0)
            memory.sums[warp][summed_token(token)][tile * TILE_ROWS + half * 8 + lane / 4] = total;
    }
    __syncthreads();
#pragma unroll
    for (int first = 0; first < TOKENS * ROWS; first += THREADS) {
        const int token = (first + threadIdx.x) / ROWS, row = (first + threadIdx.x) % ROWS;
        if (token >= tokens || first_row + row >= a.n) continue;
        int total = 0;
#pragma unroll
        for (int each = 0; each < WARPS; ++each) total += memory.sums[each][token][row];
        store_bits<Out>(a.out, (first_result + token) * a.n + first_row + row,
                        result(total, memory.steps[token], memory.rows[row]));
    }
}
