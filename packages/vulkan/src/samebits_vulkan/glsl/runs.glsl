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
shared uint patch_words[SHARED_WORDS(ROWS > 1u ? ROW_THREADS * PATCH_RUN_WORDS : 0u)];

// A thread's line, and the first column of its run, within its workgroup's patch.
uint patch_line() { return ROWS > 1u ? gl_LocalInvocationIndex / ROW_THREADS : 0u; }
uint patch_column() { return gl_LocalInvocationIndex % ROW_THREADS * RUN; }

uint patch_word(uint line, uint column) {
    return column / RUN * PATCH_RUN_WORDS + column % RUN * (COLUMN_BYTES / 4u) +
           line * X_BYTES / 4u;
}

// A thread's line, and which of the `count` stretches of that line its workgroup takes.
// Neighbouring workgroups read neighbouring memory, which in a transposed x is the next lines.
uvec2 locate_stretch(uint group, uint end_line, uint count) {
    if (ROWS == 1u) return uvec2(group / count, group % count);
    uint line_tiles = CEIL_DIV(end_line, ROWS);
    return uvec2(group % line_tiles * ROWS + patch_line(), group / line_tiles);
}

// Without patches: a thread's line and first column.
uvec2 locate_run(uint line_runs, bool one_line) {
    uint run = gl_GlobalInvocationID.x, line = uint(run >= line_runs);
    [[dont_flatten]] if (!one_line && line > 0u)
        line = run / line_runs;
    return uvec2(line, (run - line * line_runs) * RUN);
}

// What a thread loads of a patch: LOAD_ELEMS lines of one column in each turn.
uvec4 fetched[PATCH_TURNS];

uint fetched_line() { return gl_LocalInvocationIndex % COLUMN_LOADS * LOAD_ELEMS; }
uint fetched_column(uint turn) {
    return gl_LocalInvocationIndex / COLUMN_LOADS + turn * (THREADS / COLUMN_LOADS);
}

// The patch in which this thread's run starts at column `first` of `line`.
void fetch_patch(uint line, uint end_line, uint first) {
    uint own_line = line - patch_line() + fetched_line();
    uint valid = valid_items(own_line, end_line, LOAD_ELEMS) * X_BYTES;
    UNROLL for (uint turn = 0u; turn < PATCH_TURNS; ++turn) {
        uint column = first - patch_column() + fetched_column(turn);
        fetched[turn] = load_any_chunk(X, (column * column_stride + own_line) * X_BYTES, LOAD_BYTES,
                                       column < line_elems ? valid : 0u);
    }
}

// Gives each thread its run of the fetched patch. Every thread must call it.
void transpose_patch(out float x[RUN]) {
    barrier();  // The last patch has been read.
    UNROLL for (uint turn = 0u; turn < PATCH_TURNS; ++turn) {
        uint at = patch_word(fetched_line(), fetched_column(turn));
        UNROLL for (uint i = 0u; i < LOAD_BYTES / 4u; ++i)
            patch_words[at + i] = fetched[turn][i];
    }
    barrier();
    uint at = patch_word(patch_line(), patch_column()), skew = patch_line() * X_BYTES % 4u * 8u;
    UNROLL for (uint i = 0u; i < RUN; ++i)
        x[i] = upcast(X_DTYPE, patch_words[at + patch_word(0u, i)] >> skew);
}

// How many elements of a run exist, which is none from `end_line` on.
uint valid_in_run(uint line, uint end_line, uint first) {
    return line < end_line ? valid_items(first, line_elems, RUN) : 0u;
}

// A thread's RUN consecutive elements, from `first` in `line`. Gives how many exist. With patches,
// every thread must call it, each for its own place.
uint load_run(uint line, uint end_line, uint first, out float x[RUN]) {
    uint valid = valid_in_run(line, end_line, first);
    if (ROWS > 1u) {
        fetch_patch(line, end_line, first);
        transpose_patch(x);
    } else if (STRIDED) {
        UNROLL for (uint i = 0u; i < RUN; ++i) {
            uint bits = X_FILL, index = line * row_stride + (first + i) * column_stride;
            if (i < valid) bits = load_item(X, X_BYTES, index);
            x[i] = upcast(X_DTYPE, bits);
        }
    } else {
        UNROLL for (uint done = 0u; done < RUN; done += QUAD_ELEMS) {
            uint offset = (line * row_stride + first + done) * X_BYTES;
            uvec4 chunk =
                load_chunk(X, offset, 16u, valid_items(done, valid, QUAD_ELEMS) * X_BYTES);
            UNROLL for (uint i = 0u; i < QUAD_ELEMS; ++i) {
                x[done + i] = upcast(X_DTYPE, get_item(chunk, 8u * X_BYTES, i));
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

// The bits of max(0, max x) and of -min(0, min x).
uvec2 range_of(float x[RUN]) {
    int high = 0;
    uint low = SIGN;
    UNROLL for (uint i = 0u; i < RUN; ++i) {
        high = max(high, floatBitsToInt(x[i])), low = max(low, floatBitsToUint(x[i]));
    }
    return uvec2(high, low - SIGN);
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
