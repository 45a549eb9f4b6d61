// Quantizes x into shared memory, inside a matmul shader (matmul.activations). Every workgroup does
// all of it, which for a few tokens is quicker than a dispatch of its own and the barrier after it.
//
// The including shader defines X_CHUNKS, the chunks that there is room for.

shared uvec4 shared_codes[2u * X_CHUNKS];
// By term: dx and the sum, as a term reads them.
shared vec2 shared_factors[CEIL_DIV(X_CHUNKS, TERM_CHUNKS)];
shared uint chunk_amaxes[TERM_CHUNKS > 1u ? X_CHUNKS : 1u];

// The first `valid` floats from element `first` of x on, and then zeros.
void load_floats(uint first, uint valid, out float x[CHUNK_ELEMS]) {
    uint bytes = ITEM_BYTES(x_dtype);
    UNROLL for (uint done = 0u; done < CHUNK_ELEMS; done += 8u) {
        uint offset = (first + done) * bytes, valid_bytes = valid_items(done, valid, 8u) * bytes;
        uvec4 quads[2] = {uvec4(0u), uvec4(0u)};
        UNROLL for (uint i = 0u; i < 2u; ++i) {
            if (2u * i >= bytes) continue;
            if (X_WHOLE)
                quads[i] = read_quad(X_CODE, address_of(X_CODE, offset) / 16u + i);
            else
                quads[i] = load_unaligned(X_CODE, offset + 16u * i, 16u,
                                          valid_items(16u * i, valid_bytes, 16u));
        }
        UNROLL for (uint i = 0u; i < 8u; ++i) {
            uint bits = bytes == 4u ? quads[i / 4u][i % 4u] : get_item(quads[0], 16u, i);
            x[done + i] = x_dtype == FLOAT16    ? upcast(FLOAT16, bits)
                          : x_dtype == BFLOAT16 ? upcast(BFLOAT16, bits)
                                                : upcast(FLOAT32, bits);
        }
    }
}

// Every product and quotient here is a step of the spec. The sum is only read beside a minimum,
// where a block is one chunk.
void share_chunk(uint chunk, float x[CHUNK_ELEMS], float amax) {
    bool is_zero = is_below(amax, BLOCK_FLOOR), finite = is_finite(amax);
    float multiplier = divide(X_LIMIT, amax);
    uvec4 codes[2] = {uvec4(0u), uvec4(0u)};
    UNROLL for (uint i = 0u; i < CHUNK_ELEMS; ++i) {
        // The rounder's own low byte is zero, so that of the sum is the code.
        put_item(codes[i / 16u], 8u, i % 16u, floatBitsToUint(x[i] * multiplier + ROUNDER));
    }
    int sum = 0;
    UNROLL for (uint i = 0u; i < 2u; ++i) {
        if (is_zero || !finite) codes[i] = uvec4(0u);
        shared_codes[2u * chunk + i] = codes[i];
        if (HAS_MINIMUM) sum = dot16(codes[i], uvec4(EACH_BYTE), sum);
    }
    float scale = !finite ? nan() : is_zero ? X_ZERO_BLOCK_SCALE : divide(amax, X_LIMIT);
    if (chunk % TERM_CHUNKS == 0u) {
        shared_factors[chunk / TERM_CHUNKS] =
            vec2(read_factor(scale), read_factor(scale * float(sum)));
    }
}

// `tokens` rows from `first_token` on, each padded with zeros to `row_chunks`. A row past M repeats
// the last one. Every thread must call it.
void share_x(uint first_token, uint tokens, uint row_chunks, uint threads) {
    uint chunks = tokens * row_chunks;
    [[dont_unroll]] for (uint first = 0u; first < chunks; first += threads) {
        uint own = first + gl_LocalInvocationIndex, chunk = min(own, chunks - 1u);
        uint token = tokens > 1u ? chunk / row_chunks : 0u;
        uint column = (chunk - token * row_chunks) * CHUNK_ELEMS, amax = 0u;
        float x[CHUNK_ELEMS];
        if (own < chunks) {
            load_floats(min(first_token + token, m - 1u) * k + column,
                        valid_items(column, k, CHUNK_ELEMS), x);
            UNROLL for (uint i = 0u; i < CHUNK_ELEMS; ++i)
                amax = max(amax, magnitude_bits(x[i]));
            if (TERM_CHUNKS > 1u) chunk_amaxes[chunk] = amax;
        }
        if (TERM_CHUNKS > 1u) barrier();
        if (own < chunks) {
            UNROLL for (uint i = 1u; i < TERM_CHUNKS; ++i)
                amax = max(amax, chunk_amaxes[chunk ^ i]);
            share_chunk(chunk, x, uintBitsToFloat(amax));
        }
    }
    barrier();
}
