// Building whole records in shared memory. Every thread must call both functions.

// A barrier must come between this and the first store.
void clear_stage() {
    for (uint i = gl_LocalInvocationIndex; i < STAGE_WORDS; i += THREADS) STAGE_1[i] = 0u;
}

// Copies the workgroup's records, of a line of `blocks`, out to CODE.
void store_stage(uint blocks) {
    barrier();
    uint start = gl_WorkGroupID.x * STAGE_BYTES;
    uint bytes = valid_items(start, blocks * CODE_RECORD_BYTES, STAGE_BYTES);
    for (uint at = 16u * gl_LocalInvocationIndex; at < bytes; at += 16u * THREADS) {
        uvec4 chunk;
        UNROLL for (uint i = 0u; i < 4u; ++i)
            chunk[i] = STAGE_1[at / 4u + i];
        store_chunk(CODE, start + at, 16u, chunk, min(bytes - at, 16u));
    }
}
