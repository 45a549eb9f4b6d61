// write_cache.codes and write_cache.layout. LANES neighbouring threads share a head, and take its
// vectors in turn. The including shader defines that, HEAD_ELEMS and `page_size`.

const float CODE_LIMIT = float(ATTENTION_LIMIT), WIDE_LIMIT = CODE_LIMIT * 256.0;

// Where the five arrays start among the bytes of one head of one page.
#define KH_AT 0u
#define KL_AT (page_size * HEAD_ELEMS)
#define VALUES_AT (2u * KL_AT)
#define DK_AT (3u * KL_AT)
#define DV_AT (DK_AT + 4u * page_size)
#define PAGE_HEAD_BYTES (DV_AT + 4u * page_size)

uint own_lane() { return gl_LocalInvocationIndex % LANES; }

// The bits of the largest magnitude among this lane's elements.
uint lane_amax(uint slot, uint dtype, uint first) {
    uint amax = 0u;
    [[dont_unroll]] for (uint column = 4u * own_lane(); column < HEAD_ELEMS; column += 4u * LANES) {
        vec4 x = load_floats(slot, dtype, first + column, 4u);
        EACH(i, 4u) amax = max(amax, magnitude_bits(x[i]));
    }
    return amax;
}

bool counts_as_finite(uint amax) { return amax < floatBitsToUint(ATTENTION_AMAX_CEILING); }

float step_of(uint amax) {
    return floored(divide(uintBitsToFloat(amax), CODE_LIMIT), ATTENTION_FACTOR_FLOOR);
}

ivec4 nearest_integers(vec4 x) { return floatBitsToInt(x + ROUNDER) - ROUNDER_BITS; }

// The low byte of each.
uint pack_bytes(ivec4 codes) {
    uvec4 bytes = (uvec4(codes) & 0xffu) << uvec4(0u, 8u, 16u, 24u);
    return bytes.x | bytes.y | bytes.z | bytes.w;
}

// With the low ones, as signed bytes, a code is 256 * high + low.
uint pack_high_bytes(ivec4 codes) { return pack_bytes(codes + 128 >> 8); }
