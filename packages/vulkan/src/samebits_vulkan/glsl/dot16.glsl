// The dot product of sixteen signed bytes, by the `dot4` of packed_dot.glsl or plain_dot.glsl.

int dot16(uvec4 a, uvec4 b, int sum) {
    return dot4(a.w, b.w, dot4(a.z, b.z, dot4(a.y, b.y, dot4(a.x, b.x, sum))));
}
