// What the quantize shaders share: reading a run of x, reducing over threads, and the encoders.
//
// Subnormal inputs need no flushing here. Beside an amax above the block floor they are too small
// to move a code or a scale, and below it the block is a zero block.

CONSTANT(0) uint X_DTYPE = FLOAT32;
// For a transposed x, neighbouring threads take ROWS neighbouring rows, so that loads are
// coalesced.
CONSTANT(1) uint ROWS = 1u;
CONSTANT(2) bool STRIDED = false;

const uint X_BYTES = ITEM_BYTES(X_DTYPE), QUAD_ELEMS = 16u / X_BYTES;

// A thread's RUN consecutive elements, from `first` in `line`. Gives how many exist.
uint load_run(uint line, uint first, out float x[RUN]) {
    uint valid = line < lines ? valid_items(first, line_elems, RUN) : 0u;
    if (STRIDED) {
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

// The sum or the largest over `count` threads that are ROWS apart, for all of them. It goes through
// shared memory, so that it needs no subgroup operation. Every thread must call it.
uint reduce(uint which, uint value, uint count, bool adding) {
    if (count > 1u) value = exchange(2u * which, value, min(count, RADIX), ROWS, adding);
    if (count > RADIX)
        value = exchange(2u * which + 1u, value, count / RADIX, ROWS * RADIX, adding);
    return value;
}

// arithmetic.reciprocal: gives 1/amax, and scales x down with amax where that would be subnormal.
float prescaled_reciprocal(inout float x[RUN], float amax) {
    if (amax > RECIPROCAL_CEILING) {
        amax *= RECIPROCAL_PRESCALE;
        UNROLL for (uint i = 0u; i < RUN; ++i)
            x[i] *= RECIPROCAL_PRESCALE;
    }
    return divide(1.0, amax);
}

// Before it is rounded to its field.
float symmetric_scale(float amax) {
    return is_below(amax, BLOCK_FLOOR) ? ZERO_BLOCK_SCALE
           : STORES_AMAX               ? amax
                                       : divide(amax, LIMIT);
}

// Needs no clamp: three roundings cannot carry |x| <= amax as far as LIMIT + 1/2.
void encode_symmetric(float x[RUN], float amax, out uint codes[RUN]) {
    float multiplier;
    if (MULTIPLIER == MULTIPLIER_LIMIT_OVER_AMAX)
        multiplier = divide(LIMIT, amax);
    else if (MULTIPLIER == MULTIPLIER_INVERSE_STEP)
        multiplier = divide(1.0, divide(amax, LIMIT));
    else
        multiplier = prescaled_reciprocal(x, amax) * LIMIT;
    UNROLL for (uint i = 0u; i < RUN; ++i) {
        // Setting the last bit moves a tie outward, and carries no other value across one.
        uint scaled = floatBitsToUint(x[i] * multiplier) | TIES_AWAY;
        codes[i] = uint(nearest_integer(uintBitsToFloat(scaled)));
    }
}
