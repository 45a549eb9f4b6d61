// How the quantize shaders read x, a run to each thread, and reduce over threads.

CONSTANT(0) uint X_DTYPE = FLOAT32;
// Above 1, x is transposed, and a workgroup's runs make a patch of so many lines.
CONSTANT(1) uint ROWS = 1u;
CONSTANT(2) bool STRIDED = false;

const uint X_BYTES = ITEM_BYTES(X_DTYPE), QUAD_ELEMS = 16u / X_BYTES, ROW_THREADS = THREADS / ROWS;

// A patch passes through shared memory, so that it is loaded wide along x's columns and its codes
// are stored wide along the lines. A gap after each run's columns avoids bank conflicts.
const uint COLUMN_BYTES = LARGER(ROWS * X_BYTES, 4u),
           PATCH_RUN_WORDS = RUN * COLUMN_BYTES / 4u + 4u;
const uint LOAD_BYTES = COLUMN_BYTES < 16u ? COLUMN_BYTES : 16u, LOAD_ELEMS = LOAD_BYTES / X_BYTES;
const uint COLUMN_LOADS = COLUMN_BYTES / LOAD_BYTES, PATCH_TURNS = RUN / LOAD_ELEMS;
shared uint patch_words[ROWS > 1u ? ROW_THREADS * PATCH_RUN_WORDS : 1u];

// A thread's line, and the first column of its run, within its workgroup's patch.
uint patch_line() { return ROWS > 1u ? gl_LocalInvocationIndex / ROW_THREADS : 0u; }
uint patch_column() { return gl_LocalInvocationIndex % ROW_THREADS * RUN; }

uint patch_word(uint line, uint column) {
    return column / RUN * PATCH_RUN_WORDS + column % RUN * (COLUMN_BYTES / 4u) +
           line * X_BYTES / 4u;
}

void share_patch(uint first_line, uint end_line, uint first_column) {
    uint line = gl_LocalInvocationIndex % COLUMN_LOADS * LOAD_ELEMS;
    uint own_column = gl_LocalInvocationIndex / COLUMN_LOADS;
    uint valid = valid_items(first_line + line, end_line, LOAD_ELEMS) * X_BYTES;
    uvec4 chunks[PATCH_TURNS];
    UNROLL for (uint turn = 0u; turn < PATCH_TURNS; ++turn) {
        uint column = first_column + own_column + turn * (THREADS / COLUMN_LOADS);
        chunks[turn] = load_any_chunk(X, (column * column_stride + first_line + line) * X_BYTES,
                                      LOAD_BYTES, column < line_elems ? valid : 0u);
    }
    barrier();  // The last patch has been read.
    UNROLL for (uint turn = 0u; turn < PATCH_TURNS; ++turn) {
        uint at = patch_word(line, own_column + turn * (THREADS / COLUMN_LOADS));
        UNROLL for (uint i = 0u; i < LOAD_BYTES / 4u; ++i)
            patch_words[at + i] = chunks[turn][i];
    }
    barrier();
}

// A thread's RUN consecutive elements, from `first` in `line`. Gives how many exist, which is none
// from `end_line` on. With patches, every thread must call it, each for its own place.
uint load_run(uint line, uint end_line, uint first, out float x[RUN]) {
    uint valid = line < end_line ? valid_items(first, line_elems, RUN) : 0u;
    if (ROWS > 1u) {
        share_patch(line - patch_line(), end_line, first - patch_column());
        uint at = patch_word(patch_line(), patch_column()), skew = patch_line() * X_BYTES % 4u * 8u;
        UNROLL for (uint i = 0u; i < RUN; ++i)
            x[i] = widen(X_DTYPE, patch_words[at + patch_word(0u, i)] >> skew);
    } else if (STRIDED) {
        UNROLL for (uint i = 0u; i < RUN; ++i) {
            uint bits = X_FILL, index = line * row_stride + (first + i) * column_stride;
            if (i < valid) bits = load_item(X, X_BYTES, index);
            x[i] = widen(X_DTYPE, bits);
        }
    } else {
        UNROLL for (uint done = 0u; done < RUN; done += QUAD_ELEMS) {
            uint offset = (line * row_stride + first + done) * X_BYTES;
            uvec4 chunk =
                load_chunk(X, offset, 16u, valid_items(done, valid, QUAD_ELEMS) * X_BYTES);
            UNROLL for (uint i = 0u; i < QUAD_ELEMS; ++i) {
                x[done + i] = widen(X_DTYPE, get_item(chunk, 8u * X_BYTES, i));
            }
        }
    }
    return valid;
}

uint largest_magnitude(float x[RUN]) {
    uint largest = 0u;
    UNROLL for (uint i = 0u; i < RUN; ++i)
        largest = max(largest, magnitude_bits(x[i]));
    return largest;
}

// Each exchange of a shader has memory of its own, so that none waits for an earlier one's reads.
const uint RADIX = 16u, MOST_REDUCTIONS = 2u;
shared uint exchanged[2u * MOST_REDUCTIONS][THREADS];

// Each thread combines the values of `count` threads that are `stride` apart.
uint exchange(uint which, uint value, uint count, uint stride, bool adding) {
    exchanged[which][gl_LocalInvocationIndex] = value;
    barrier();
    UNROLL for (uint i = 1u; i < count; ++i) {
        uint other = exchanged[which][gl_LocalInvocationIndex ^ i * stride];
        value = adding ? value + other : max(value, other);
    }
    return value;
}

// The sum or the largest over `count` neighbouring threads, for all of them. It goes through
// shared memory, so that it needs no subgroup operation. Every thread must call it.
uint reduce(uint which, uint value, uint count, bool adding) {
    if (count > 1u) value = exchange(2u * which, value, min(count, RADIX), 1u, adding);
    if (count > RADIX) value = exchange(2u * which + 1u, value, count / RADIX, RADIX, adding);
    return value;
}
