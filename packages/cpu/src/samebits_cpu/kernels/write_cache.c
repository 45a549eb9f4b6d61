// spec/operations/write_cache.yaml. An item is one head of a token.
#include "cache.h"

typedef struct {
    Cache cache;
    Floats k, v;
    const i32* slots;
    i64 k_stride, v_stride;
} Write;

KERNEL(write_cache, Write) {
    const Cache cache = a->cache;
    for (i64 item = first; item < end; ++item) {
        const i64 token = item / cache.heads, head = item % cache.heads, slot = a->slots[token];
        if (slot < 0 || slot >= cache.pages * cache.page_size) continue;
        i32v keys[HEAD_VECTORS], values[HEAD_VECTORS];
        const float dk = quantize_head(a->k, token * a->k_stride + head * HEAD, 256, keys);
        const float dv = quantize_head(a->v, token * a->v_stride + head * HEAD, 1, values);
        const bool finite = dk == dk && dv == dv;
        const Entry entry = entry_at(cache, slot / cache.page_size, head, slot % cache.page_size);
        *entry.dk = finite ? dk : 0.0f, *entry.dv = finite ? dv : NAN;
        for (int d = 0; d < HEAD; d += LANES)
            write_bytes(finite ? keys[d / LANES] : 0, entry.high + d, entry.low + d);
        ROLLED for (int d = 0; d < HEAD; ++d) {
            entry.values[d * cache.page_size] = finite ? ((const i32*)values)[d] : 0;
        }
    }
}
