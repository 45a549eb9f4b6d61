// Building whole records, or words of narrow scales, in shared memory. Every thread must call both
// functions.

// A barrier must come between this and the first store.
void clear_stage() {
    for (uint i = gl_LocalInvocationIndex; i < STAGE_WORDS; i += THREADS) STAGE_1[i] = 0u;
}

// Copies out the workgroup's part of a line of `line_bytes`.
void store_stage(uint slot, uint line_bytes) {
    barrier();
    uint start = gl_WorkGroupID.x * STAGE_BYTES;
    uint bytes = valid_items(start, line_bytes, STAGE_BYTES);
    for (uint at = 16u * gl_LocalInvocationIndex; at < bytes; at += 16u * THREADS) {
        uvec4 chunk;
        UNROLL for (uint i = 0u; i < 4u; ++i)
            chunk[i] = STAGE_1[at / 4u + i];
        store_chunk(slot, start + at, 16u, chunk, min(bytes - at, 16u));
    }
}
