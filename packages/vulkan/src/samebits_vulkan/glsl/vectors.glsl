// Neighbouring floats of any dtype. A thread takes a vector of four at once, or a run of eight.

#define Run vec4[2]

// A rare way takes a vector's elements in a loop, to keep the code short.
#define ONE_BY_ONE(function, a, b)                 \
    [[dont_unroll]] for (uint i = 0u; i < 4u; ++i) \
    a = vec4(a.yzw, function(a.x, b.x)), b = b.yzwx

// valid_items, which with ALIGNED are all or none.
uint valid_floats(uint first, uint count, uint most) {
    return ALIGNED ? (first < count ? most : 0u) : valid_items(first, count, most);
}

vec4 upcast_four(uint dtype, uvec4 bits) {
    if (dtype != FLOAT32) bits = uvec4(bits.x, bits.x >> 16u, bits.y, bits.y >> 16u);
    vec4 values;
    EACH(i, 4u) values[i] = upcast(dtype, bits[i]);
    return values;
}

// The first `valid` elements from `index` on, and then zeros. Subnormals are left as they are.
vec4 load_floats(uint slot, uint dtype, uint index, uint valid) {
    uint bytes = dtype == FLOAT32 ? 4u : 2u;
    return upcast_four(dtype, load_any_chunk(slot, index * bytes, 4u * bytes, valid * bytes));
}

// The same, of a run.
Run load_run(uint slot, uint dtype, uint index, uint valid) {
    uint bytes = dtype == FLOAT32 ? 4u : 2u;
    uvec4 bits;
    Run values;
    EACH(v, 2u) {
        uint rest = valid_items(16u * v, valid * bytes, 16u);
        if (v == 0u || bytes == 4u) bits = load_any_chunk(slot, index * bytes + 16u * v, 16u, rest);
        values[v] = upcast_four(dtype, bits);
        bits = bits.zwxy;
    }
    return values;
}

// It is NaN if any of them is.
float sum_of_magnitudes(vec4 values) {
    return abs(values.x) + abs(values.y) + abs(values.z) + abs(values.w);
}

// arithmetic.output, as f32. Here and below, none of the values is subnormal.
vec4 rounded(uint dtype, vec4 values) {
    // A NaN or a huge value is rare, and the others have a quicker way.
    if (dtype == BFLOAT16 && is_below(sum_of_magnitudes(values), 1.0e30)) {
        EACH(i, 4u) values[i] = round_to_bits(values[i], 8u);
    } else {
        EACH(i, 4u) values[i] = round_to(dtype, values[i]);
    }
    return values;
}

uvec4 downcast_four(uint dtype, vec4 values) {
    uvec4 bits;
    if (dtype == BFLOAT16) {
        bits = floatBitsToUint(rounded(BFLOAT16, values));
        return uvec4(bits.xz >> 16u | bits.yw & 0xffff0000u, 0u, 0u);
    }
    EACH(i, 4u) bits[i] = downcast(dtype, values[i]);
    return dtype == FLOAT32 ? bits : uvec4(bits.xz | bits.yw << 16u, 0u, 0u);
}

void store_floats(uint slot, uint dtype, uint index, vec4 values, uint valid) {
    uint bytes = dtype == FLOAT32 ? 4u : 2u;
    store_chunk(slot, index * bytes, 4u * bytes, downcast_four(dtype, values), valid * bytes);
}

void store_run(uint slot, uint dtype, uint index, Run values, uint valid) {
    uint bytes = dtype == FLOAT32 ? 4u : 2u;
    uvec4 bits = uvec4(0u);
    EACH(v, 2u) {
        uvec4 four = downcast_four(dtype, values[v]);
        bits = bytes == 4u ? four : uvec4(bits.zw, four.xy);
        uint done = bytes == 4u ? 16u * v : 0u, rest = valid_items(done, valid * bytes, 16u);
        if (v == 1u || bytes == 4u) store_chunk(slot, index * bytes + done, 16u, bits, rest);
    }
}

// The F() of several rules. A product drops the sign, since a GPU has a pipe to spare for those.
float floored(float value, float floor) {
    return 2u * floatBitsToUint(value) < 2u * floatBitsToUint(floor) ? 0.0 : value;
}

vec4 floored(vec4 values, float floor) {
    EACH(i, 4u) values[i] = floored(values[i], floor);
    return values;
}

uint largest_magnitude(uint so_far, Run values) {
    EACH(i, 8u) so_far = max(so_far, magnitude_bits(values[i / 4u][i % 4u]));
    return so_far;
}
