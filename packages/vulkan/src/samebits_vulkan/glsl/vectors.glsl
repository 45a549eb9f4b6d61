// Four neighbouring floats of any dtype, which is what a thread of most operations takes at once.

#define EACH(index, count) UNROLL for (uint index = 0u; index < count; ++index)

// The first `valid` elements from `index` on, and then zeros. Subnormals are left as they are.
vec4 load_floats(uint slot, uint dtype, uint index, uint valid) {
    uint bytes = dtype == FLOAT32 ? 4u : 2u;
    uvec4 bits = load_any_chunk(slot, index * bytes, 4u * bytes, valid * bytes);
    if (bytes == 2u) bits = uvec4(bits.x, bits.x >> 16u, bits.y, bits.y >> 16u);
    vec4 values;
    EACH(i, 4u) values[i] = upcast(dtype, bits[i]);
    return values;
}

// None of the values is subnormal.
void store_floats(uint slot, uint dtype, uint index, vec4 values, uint valid) {
    uint bytes = dtype == FLOAT32 ? 4u : 2u;
    uvec4 bits;
    EACH(i, 4u) bits[i] = downcast(dtype, values[i]);
    if (bytes == 2u) bits = uvec4(bits.xz | bits.yw << 16u, 0u, 0u);
    store_chunk(slot, index * bytes, 4u * bytes, bits, valid * bytes);
}

// The F() of several rules.
float floored(float value, float floor) { return is_below(value, floor) ? 0.0 : value; }

vec4 floored(vec4 values, float floor) {
    EACH(i, 4u) values[i] = floored(values[i], floor);
    return values;
}
