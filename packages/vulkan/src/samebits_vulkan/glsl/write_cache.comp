#version 450
// write_cache. A workgroup takes one head of TOKENS tokens.
//
// A page has its values by element, so a word belongs to four slots. The values therefore go
// through shared memory, and tokens with consecutive slots are stored as whole words.
#include "types.glsl"

CONSTANT(0) uint DTYPE = FLOAT32;
CONSTANT(1) uint TOKENS = 32u;

#define EACH_INPUT(DO) DO(0, K) DO(1, V) DO(2, SLOTS)
#define EACH_OUTPUT(DO) DO(3, CACHE)
#define ARGUMENTS                                                                        \
    uint tokens, heads, head_size, page_size, all_slots, k_pitch, k_head_pitch, v_pitch, \
        v_head_pitch
#include "memory.glsl"
#include "floats.glsl"
#include "vectors.glsl"

#define HEAD_ELEMS head_size
const uint LANES = THREADS / TOKENS, MOST_HEAD_WORDS = 64u, SKIPPED = ~0u;
#include "heads.glsl"

layout(local_size_x = THREADS) in;

shared uint k_amaxes[TOKENS], v_amaxes[TOKENS];
shared uint values[TOKENS][MOST_HEAD_WORDS + 1u];
// The byte of the cache that takes each token's first value.
shared uint value_bytes[TOKENS];

void store_word(uint offset, uint word) { store_item(CACHE, 4u, offset / 4u, word); }

// All zeros if the step is.
ivec4 load_codes(uint slot, uint index, float step, float multiplier) {
    return step > 0.0 ? nearest_integers(load_floats(slot, DTYPE, index, 4u) * multiplier)
                      : ivec4(0);
}

void store_values(uint column, uint count) {
    uint word = 0u, mask = 0u;
    [[dont_unroll]] for (uint t = 0u; t < count; ++t) {
        uint at = value_bytes[t], shift = at % 4u * 8u;
        if (at != SKIPPED) {
            word |= (values[t][column / 4u] >> column % 4u * 8u & 0xffu) << shift;
            mask |= 0xffu << shift;
            if (t + 1u == TOKENS || value_bytes[t + 1u] / 4u != at / 4u) {
                merge_word(CACHE, address_of(CACHE, at + column * page_size) / 4u, word, mask);
                word = mask = 0u;
            }
        }
    }
}

void main() {
    uint head = gl_WorkGroupID.x % heads, t = gl_LocalInvocationIndex / LANES;
    uint token = gl_WorkGroupID.x / heads * TOKENS + t;
    uint slot = token < tokens ? load_word(SLOTS, token) : SKIPPED, i = slot % page_size;
    uint k_at = token * k_pitch + head * k_head_pitch, v_at = token * v_pitch + head * v_head_pitch;
    uint page_at = (slot / page_size * heads + head) * PAGE_HEAD_BYTES;
    bool is_inside = slot < all_slots;

    if (own_lane() == 0u) k_amaxes[t] = v_amaxes[t] = 0u;
    barrier();
    if (token < tokens) {
        uvec2 own = uvec2(lane_amax(K, DTYPE, k_at), lane_amax(V, DTYPE, v_at));
        atomicMax(k_amaxes[t], own.x), atomicMax(v_amaxes[t], own.y);
    }
    if (own_lane() == 0u) value_bytes[t] = is_inside ? page_at + VALUES_AT + i : SKIPPED;
    barrier();
    if (is_inside) {
        uvec2 amax = uvec2(k_amaxes[t], v_amaxes[t]);
        bool finite = counts_as_finite(max(amax.x, amax.y));
        float dk = finite ? step_of(amax.x) : 0.0, dv = finite ? step_of(amax.y) : 0.0;
        float k_multiplier = divide(WIDE_LIMIT, uintBitsToFloat(amax.x));
        float v_multiplier = divide(CODE_LIMIT, uintBitsToFloat(amax.y));
        [[dont_unroll]] for (uint column = 4u * own_lane(); column < head_size;
                             column += 4u * LANES) {
            ivec4 codes = load_codes(K, k_at + column, dk, k_multiplier);
            store_word(page_at + KH_AT + i * head_size + column, pack_high_bytes(codes));
            store_word(page_at + KL_AT + i * head_size + column, pack_bytes(codes));
            values[t][column / 4u] = pack_bytes(load_codes(V, v_at + column, dv, v_multiplier));
        }
        if (own_lane() == 0u) {
            store_word(page_at + DK_AT + 4u * i, floatBitsToUint(dk));
            store_word(page_at + DV_AT + 4u * i, finite ? floatBitsToUint(dv) : NAN_F32);
        }
    }
    barrier();
    if (gl_LocalInvocationIndex < head_size)
        store_values(gl_LocalInvocationIndex, min(tokens - (token - t), TOKENS));
}
