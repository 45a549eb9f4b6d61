// The encoders that search a table, by the cells of `samebits.codebook`. Each first copies its
// cells to shared memory, and a barrier must come between that and their use.

shared float cell_thresholds[CELLS];
shared uint cell_codes[CELLS];

void share_cells() {
    uint own = gl_LocalInvocationIndex;
    if (own < CELLS) cell_thresholds[own] = CELL_THRESHOLDS(own), cell_codes[own] = CELL_CODES(own);
}

// Counts the thresholds below a value with one comparison.
void encode_codebook(float x[RUN], float amax, out uint codes[RUN]) {
    UNROLL for (uint i = 0u; i < RUN; ++i) {
        // From the input, since the product may underflow.
        codes[i] = floatBitsToUint(x[i]) >= (SIGN | SMALLEST_NORMAL) ? SIGN_CODE : 0u;
    }
    prescale(x, amax);
    float reciprocal = prescaled_reciprocal(amax);
    UNROLL for (uint i = 0u; i < RUN; ++i) {
        float normalized = (SIGN_CODE != 0u ? abs(x[i]) : x[i]) * reciprocal;
        uint cell = floatBitsToUint(normalized * CELL_SCALE + (ROUNDER + CELLS / 2u)) % CELLS;
        uint both = cell_codes[cell];
        codes[i] |= normalized > cell_thresholds[cell] ? both >> 8u : both & 0xffu;
    }
}

const uint RANK_QUADS = CEIL_DIV(LAST_RANK - FIRST_RANK + 1u, 4u);
shared uint ranks[4u * RANK_QUADS];

void share_ranks() {
    UNROLL for (uint done = 0u; done < RANK_QUADS; done += THREADS) {
        uint own = done + gl_LocalInvocationIndex;
        if (own < RANK_QUADS) {
            uvec4 quad = read_aligned(LOOKUP, address_of(LOOKUP, 16u * own), 16u);
            UNROLL for (uint i = 0u; i < 4u; ++i)
                ranks[4u * own + i] = quad[i];
        }
    }
}

// Steps up or down from the code of zero, as `samebits.codebook.Ranks` explains.
void encode_nearest(float x[RUN], float amax, out uint codes[RUN]) {
    prescale(x, amax);
    float reciprocal = prescaled_reciprocal(amax);
    UNROLL for (uint i = 0u; i < RUN; ++i) {
        uint bits = clamp(floatBitsToUint(abs(x[i]) * reciprocal), FIRST_RANK << RANK_SHIFT,
                          (LAST_RANK + 1u << RANK_SHIFT) - 1u);
        int steps = int(ranks[(bits >> RANK_SHIFT) - FIRST_RANK] + bits >> RANK_SHIFT);
        codes[i] = uint(max(int(ZERO_CODE) + (floatBitsToInt(x[i]) < 0 ? -steps : steps), 0));
    }
}
