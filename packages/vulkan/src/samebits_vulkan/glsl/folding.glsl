// From the tiles of a folded weight (docs/backends.md) to its signed bytes w8 (fold.codes).
//
// A thread takes a pair of runs: the same 32 columns of the rows `row` and `row` + 8 of a tile,
// whose fields lie side by side. The including shader has the buffers WEIGHT and ROW_FACTORS, and
// the arguments n, k_tile_bytes and table_words. A row whose F is 0 may fold to anything.

// The Tiling, as far as spec.glsl has no constant for it. The ids lie beyond those.
CONSTANT(1000) uint TILE_BYTES = 2048u;
CONSTANT(1001) uint CODE_OFFSET = 0u;
CONSTANT(1002) bool HAS_TABLE = false;
CONSTANT(1003) bool FLOAT_LEVELS = false;
CONSTANT(1004) float LEVEL_FACTOR = 1.0;
CONSTANT(1005) bool PAIRED_SUB_SCALES = false;
#define TILE_FIELD(id, NAME)              \
    CONSTANT(id) uint NAME##_VALUES = 0u; \
    CONSTANT(id + 1) uint NAME##_START = 0u
TILE_FIELD(1010, SCALE);
TILE_FIELD(1012, SUB_SCALE);
TILE_FIELD(1014, MINIMUM);
TILE_FIELD(1016, SUB_MINIMUM);
TILE_FIELD(1018, ZERO_POINT);
TILE_FIELD(1020, FACTOR);
TILE_FIELD(1022, PHASE);
// The copies of `levels` in shared memory. With more, fewer lookups wait for each other. With none,
// a table is looked up code by code, which takes twice the lookups and next to no memory.
CONSTANT(1030) uint TABLE_COPIES = 1u;

const uint FACTOR_DTYPE = FLOAT16, PHASE_DTYPE = UINT8;  // An integer factor is as wide.
const uint RUN = 32u, TILE_RUNS = FOLD_BLOCK_ELEMS / RUN, PAIR_ROWS = TILE_ROWS / 2u;
const uint TILE_PAIRS = PAIR_ROWS * TILE_RUNS;
// The bits that each code has in the two parts of a tile.
const uint FIRST_BITS = CODE_BITS < 4u ? 2u : 4u, SECOND_BITS = CODE_BITS - FIRST_BITS;
#define PART_BYTES(bits) (TILE_ROWS * FOLD_BLOCK_ELEMS / 8u * (bits))
// Tiles without fields hold w8 itself, as fold_weight.comp writes it.
const bool EXPANDED = SCALE_VALUES + FACTOR_VALUES == 0u;
const uint SIGNS = 0x80808080u, EVEN_BYTES = 0x00ff00ffu, EACH_HALF = 0x10001u;

// By byte: its level as a float, or the levels of its two codes as low + high * 2^16.
shared uint levels[LARGER(256u * TABLE_COPIES, 16u)];

uint table_level(uint code) {
    uint word = code < 8u ? (code < 4u ? table_words[0] : table_words[1])
                          : (code < 12u ? table_words[2] : table_words[3]);
    return uint(bitfieldExtract(int(word), int(code % 4u * 8u), 8));
}

// Every thread must call it, and a barrier must follow.
void share_levels(uint threads) {
    uint own = gl_LocalInvocationIndex;
    if (TABLE_COPIES == 0u) {
        if (HAS_TABLE && own < 16u) levels[own] = table_level(own);
        return;
    }
    for (uint byte = own; byte < 256u; byte += threads) {
        uint entry = FLOAT_LEVELS ? floatBitsToUint(upcast_e4m3(byte))
                                  : table_level(byte % 16u) + (table_level(byte / 16u) << 16u);
        UNROLL for (uint i = 0u; i < TABLE_COPIES; ++i)
            levels[byte * TABLE_COPIES + (byte ^ i) % TABLE_COPIES] = entry;
    }
}

uint look_up(uint word, int byte) {
    if (TABLE_COPIES == 0u)
        return levels[word >> 8 * byte & 15u] + (levels[word >> 8 * byte + 4 & 15u] << 16u);
    return levels[bitfieldExtract(word, 8 * byte, 8) * TABLE_COPIES +
                  gl_LocalInvocationIndex % TABLE_COPIES];
}

// Row tiles past N repeat the last one.
uint existing(uint row_tile) { return min(row_tile, (n - 1u) / TILE_ROWS); }

// F of a pair's two rows. The matrix starts at the row `first` of ROW_FACTORS.
vec2 load_pair_factors(uint first, uint row_tile, uint row) {
    uint at = 2u * (first + existing(row_tile) * TILE_ROWS + row);
    return uintBitsToFloat(
        uvec2(load_word(ROW_FACTORS, at), load_word(ROW_FACTORS, at + 2u * PAIR_ROWS)));
}

// In units of 16 bytes, so that the compiler knows a tile to be aligned.
uint tile_at(uint k_tile, uint row_tile) {
    return address_of(WEIGHT, 0u) / 16u + existing(row_tile) * (TILE_BYTES / 16u) +
           k_tile * (k_tile_bytes / 16u);
}

uvec4 read_tile(uint tile, uint offset, uint bytes) {
    return read_aligned(WEIGHT, tile * 16u + offset, bytes);
}

// As it was loaded. Nothing is computed from it yet, so that no thread waits for a load too early.
struct Pair {
    uvec4 first_part[2], second_part[2];
    uvec4 scale, sub_scale, minimum, sub_minimum, zero_point, factor, phase;
    uint tile;
};

// Counted in a field's values for two rows.
uint value_of(uint values, uint row, uint run) { return row * values + run * values / TILE_RUNS; }

uvec4 load_field(uint tile, uint start, uint values, uint dtype, uint row, uint run) {
    if (values == 0u) return uvec4(0u);
    uint both = 2u * ITEM_BYTES(dtype), bytes = values > TILE_RUNS ? 2u * both : both;
    return read_tile(tile, start + value_of(values, row, run) * both, max(bytes, 4u));
}

#define LOAD_FIELD(NAME) load_field(tile, NAME##_START, NAME##_VALUES, NAME##_DTYPE, row, run)

Pair load_pair(uint tile, uint row, uint run) {
    const uint FIRST_BYTES = RUN / 8u * FIRST_BITS, SECOND_BYTES = RUN / 8u * SECOND_BITS;
    Pair pair;
    UNROLL for (uint i = 0u; i < 2u; ++i) {
        uint index = (row + i * PAIR_ROWS) * TILE_RUNS + run;
        pair.first_part[i] = read_tile(tile, FIRST_BYTES * index, FIRST_BYTES);
        pair.second_part[i] =
            read_tile(tile, PART_BYTES(FIRST_BITS) + SECOND_BYTES * index, SECOND_BYTES);
    }
    pair.scale = LOAD_FIELD(SCALE), pair.sub_scale = LOAD_FIELD(SUB_SCALE);
    pair.minimum = LOAD_FIELD(MINIMUM);
    pair.sub_minimum = PAIRED_SUB_SCALES ? uvec4(0u) : LOAD_FIELD(SUB_MINIMUM);
    pair.zero_point = LOAD_FIELD(ZERO_POINT), pair.phase = LOAD_FIELD(PHASE);
    pair.factor = PHASE_VALUES > 0u ? uvec4(0u) : LOAD_FIELD(FACTOR);
    pair.tile = tile;
    return pair;
}

// Sixteen columns of a pair. `lower` tells which of its rows, and `right` which half of the run.
struct Quad {
    uint row, run, lower, right;
};

uint field_bits(uvec4 loaded, uint values, uint dtype, Quad quad) {
    uint bits = 8u * ITEM_BYTES(dtype);
    if (values > TILE_RUNS) return get_item(loaded, bits, 2u * quad.right + quad.lower);
    if (bits == 8u) loaded.x >>= value_of(values, quad.row, quad.run) % 2u * 16u;
    return get_item(loaded, bits, quad.lower);
}

#define FIELD_BITS(NAME, loaded) field_bits(loaded, NAME##_VALUES, NAME##_DTYPE, quad)
#define FIELD(NAME, loaded) upcast_finite(NAME##_DTYPE, FIELD_BITS(NAME, loaded))

// Any other value makes its row special.
float upcast_finite(uint dtype, uint bits) {
    if (dtype != FLOAT16) return upcast(dtype, bits);
    return uintBitsToFloat(upcast_f16_magnitude(bits) | bits << 16u & SIGN);
}

uint signed_half(uint word) { return uint(bitfieldExtract(int(word), 0, 16)); }

// The r of fold.codes.
// One that is too large for nearest_integer meets only levels of 0, and so cancels.
uint fixed_scale(Pair pair, Quad quad, float row_factor) {
    if (FACTOR_VALUES > 0u) return signed_half(FIELD_BITS(FACTOR, pair.factor));
    float dw = UE8M0_SCALES ? uintBitsToFloat(upcast_ue8m0(FIELD_BITS(SCALE, pair.scale)))
                            : FIELD(SCALE, pair.scale);
    if (PAIRED_SUB_SCALES)
        dw *= float(FIELD_BITS(SUB_SCALE, pair.sub_scale) & 15u);
    else if (HAS_SUB_SCALE)
        dw *= FIELD(SUB_SCALE, pair.sub_scale);
    if (LEVEL_FACTOR != 1.0) dw *= LEVEL_FACTOR;
    return uint(nearest_integer(dw * row_factor));
}

// The c of fold.codes.
uint fixed_minimum(Pair pair, Quad quad, float row_factor) {
    if (!HAS_MINIMUM) return 0u;
    float mw = FIELD(MINIMUM, pair.minimum);
    if (PAIRED_SUB_SCALES)
        mw *= float(FIELD_BITS(SUB_SCALE, pair.sub_scale) >> 4u);
    else if (HAS_SUB_MINIMUM)
        mw *= FIELD(SUB_MINIMUM, pair.sub_minimum);
    int rounded = nearest_integer(mw * row_factor);
    return uint(ADDS_MINIMUM ? rounded : -rounded);
}

// Where blocks cross rows, r of one column. Such weights are rare, so it is loaded on the spot.
uint crossing_scale(Pair pair, Quad quad, uint column) {
    uint value = (FIELD_BITS(PHASE, pair.phase) + quad.run * RUN + 16u * quad.right + column) /
                 SUB_BLOCK_ELEMS;
    uint both = read_tile(pair.tile, FACTOR_START + 4u * (quad.row * FACTOR_VALUES + value), 4u).x;
    return signed_half(both >> 16u * quad.lower);
}

// Word `i` of a quad, with the `bits` that a part has of a code in each byte.
uint part_bytes(uvec4 part, uint bits, Quad quad, uint i) {
    uint bit = (2u * quad.right + i / 2u) * bits;
    return part[bit / 4u] >> i % 2u * 4u + bit % 4u & low_bits(bits) * EACH_BYTE;
}

// The same, with a whole code in each.
uint code_bytes(Pair pair, Quad quad, uint i) {
    uvec4 first = pair.first_part[quad.lower], second = pair.second_part[quad.lower];
    if (CODE_BITS == 8u) return quad.right == 0u ? first[i] : second[i];
    uint high = part_bytes(second, SECOND_BITS, quad, i);
    return part_bytes(first, FIRST_BITS, quad, i) | high << FIRST_BITS;
}

// The same four columns as two words: 0 and 2 in the halves of one, and 1 and 3 in the other's.
// A table's levels come as its bytes have their codes: 0 and 1, and then 2 and 3.
uvec2 spread_codes(Pair pair, Quad quad, uint i) {
    if (CODE_BITS != 4u) {
        uint bytes = code_bytes(pair, quad, i);
        return uvec2(bytes, bytes >> 8u) & EVEN_BYTES;
    }
    uint word = pair.first_part[quad.lower][2u * quad.right + i / 2u];
    if (!HAS_TABLE) return uvec2(word) >> uvec2(0u, 8u) + i % 2u * 4u & 15u * EACH_HALF;
    return uvec2(look_up(word, int(i % 2u * 2u)), look_up(word, int(i % 2u * 2u + 1u)));
}

// A shader that may use 8-bit integers defines BYTE_VECTORS, with which moving bytes takes fewer
// instructions.
uint low_bytes(uvec4 words) {
#ifdef BYTE_VECTORS
    return pack32(u8vec4(words));
#else
    uvec4 placed = (words & 0xffu) << uvec4(0u, 8u, 16u, 24u);
    return placed.x | placed.y | placed.z | placed.w;
#endif
}

// The high byte of each half of what spread_codes gave, in the order of the columns.
uint high_bytes(uvec2 words) {
#ifdef BYTE_VECTORS
    u8vec4 bytes = u8vec4(unpack8(words.x).yw, unpack8(words.y).yw);
    return pack32(HAS_TABLE ? bytes : bytes.xzyw);
#else
    if (HAS_TABLE) return low_bytes(words.xxyy >> uvec4(8u, 24u, 8u, 24u));
    return words.x >> 8u & EVEN_BYTES | words.y & ~EVEN_BYTES;
#endif
}

// fold.float_levels. The product is exact, and the sum rounds it and leaves w8 in its low byte.
uint fold_floats(uint codes, float f) {
    uvec4 sums;
    UNROLL for (int byte = 0; byte < 4; ++byte)
        sums[byte] = floatBitsToUint(uintBitsToFloat(look_up(codes, byte)) * f + ROUNDER);
    return low_bytes(sums);
}

// The two halves of a word take one multiply-add. With 2^15 added to each, neither borrows from the
// other, and its high byte is w8 + 128.
uvec4 fold_quad(Pair pair, Quad quad, vec2 row_factors) {
    const uint BIAS = (1u << 15u) + (1u << FOLD_FRACTION_BITS - 1u);
    uint r = fixed_scale(pair, quad, row_factors[quad.lower]);
    uint zero = CODE_OFFSET + FIELD_BITS(ZERO_POINT, pair.zero_point);
    uint c = (fixed_minimum(pair, quad, row_factors[quad.lower]) - zero * r + BIAS) * EACH_HALF;
    uvec4 folded;
    UNROLL for (uint i = 0u; i < 4u; ++i) {
        if (EXPANDED) {
            folded[i] = code_bytes(pair, quad, i);
        } else if (FLOAT_LEVELS) {
            folded[i] = fold_floats(code_bytes(pair, quad, i), FIELD(FACTOR, pair.factor));
        } else {
            uvec2 both = spread_codes(pair, quad, i), sums = both * r + c;
            UNROLL for (uint j = 0u; j < 2u; ++j) {
                if (PHASE_VALUES == 0u) continue;
                uint low = signed_half(both[j]), column = 4u * i + 2u * j;
                sums[j] = low * crossing_scale(pair, quad, column) +
                          (both[j] - low) * crossing_scale(pair, quad, column + 1u) +
                          BIAS * EACH_HALF;
            }
            folded[i] = high_bytes(sums) ^ SIGNS;
        }
    }
    return folded;
}

// Each `lower` and `right` of a pair.
#define EACH_QUAD                                     \
    UNROLL for (uint lower = 0u; lower < 2u; ++lower) \
        UNROLL for (uint right = 0u; right < 2u; ++right)
