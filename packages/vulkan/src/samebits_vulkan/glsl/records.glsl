// Building whole records, or words of narrow scales, in shared memory. Every thread must call both
// functions.

// A barrier must come between this and the first store.
void clear_stage() {
    UNROLL for (uint done = 0u; done < STAGE_WORDS; done += THREADS) {
        uint own = done + gl_LocalInvocationIndex;
        if (own < STAGE_WORDS) STAGE_1[own] = 0u;
    }
}

// Copies out the workgroup's part of a line of `line_bytes`.
void store_stage(uint slot, uint line_bytes) {
    barrier();
    uint start = gl_WorkGroupID.x * STAGE_BYTES;
    uint bytes = valid_items(start, line_bytes, STAGE_BYTES);
    UNROLL for (uint done = 0u; done < STAGE_BYTES; done += 16u * THREADS) {
        uint at = done + 16u * gl_LocalInvocationIndex;
        if (at >= bytes) continue;
        uvec4 chunk;
        UNROLL for (uint i = 0u; i < 4u; ++i)
            chunk[i] = STAGE_1[at / 4u + i];
        store_chunk(slot, start + at, 16u, chunk, min(bytes - at, 16u));
    }
}
