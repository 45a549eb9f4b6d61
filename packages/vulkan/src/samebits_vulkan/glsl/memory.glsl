// Loads and stores at any byte address, on devices that have only 32-bit storage (memory.extent).
//
// A shader lists its buffers in EACH_INPUT and EACH_OUTPUT, and its push constants in ARGUMENTS.
// GLSL cannot pass a buffer to a function, so these take its slot, a constant once they are
// inlined. Offsets count from the start of the buffer's window, which the host keeps below 2^30
// bytes. A slot named A_OR_B takes either of two buffers that no format has together.
//
// No word is touched that holds no byte of the window. Part of a word is stored by two integer
// atomics, which commute with those of the threads that own its other bits.

// Whether the host has seen that every chunk is aligned, and either whole or absent. The code for
// the others is then left out, which makes a short dispatch much quicker.
CONSTANT(31) bool ALIGNED = false;

layout(push_constant) uniform Arguments {
    uint starts[BINDINGS];
    ARGUMENTS;
};

#define DECLARE(slot, NAME, access)                                          \
    const uint NAME = slot;                                                  \
    layout(binding = slot) access buffer NAME##_words { uint NAME##_1[]; };  \
    layout(binding = slot) access buffer NAME##_pairs { uvec2 NAME##_2[]; }; \
    layout(binding = slot) access buffer NAME##_quads { uvec4 NAME##_4[]; };
#define DECLARE_INPUT(slot, NAME) DECLARE(slot, NAME, readonly)
#define DECLARE_OUTPUT(slot, NAME) DECLARE(slot, NAME, )
EACH_INPUT(DECLARE_INPUT)
EACH_OUTPUT(DECLARE_OUTPUT)

// With STAGE_WORDS, one more slot leads to shared memory. A shader that stores to it through these
// functions clears it first.
const uint STAGE = BINDINGS;
#ifdef STAGE_WORDS
shared uint STAGE_1[STAGE_WORDS];
#endif

uint address_of(uint slot, uint offset) {
    return offset + (slot == STAGE ? 0u : starts[slot % BINDINGS]);
}

uint read_word(uint slot, uint index) {
    uint word = 0u;
#define READ_WORD(own, NAME) \
    if (slot == own) word = NAME##_1[index];
    EACH_INPUT(READ_WORD)
#ifdef STAGE_WORDS
    if (slot == STAGE) word = STAGE_1[index];
#endif
    return word;
}

// 4, 8 or 16 bytes, at an address that is a multiple of that.
uvec4 read_aligned(uint slot, uint address, uint bytes) {
    uvec4 chunk = uvec4(0u);
#define READ_ALIGNED(own, NAME)                               \
    if (slot == own) {                                        \
        if (bytes == 16u) chunk = NAME##_4[address / 16u];    \
        if (bytes == 8u) chunk.xy = NAME##_2[address / 8u];   \
        if (bytes == 4u) chunk.x = NAME##_1[address / 4u];    \
    }
    EACH_INPUT(READ_ALIGNED)
    return chunk;
}

void write_aligned(uint slot, uint address, uint bytes, uvec4 chunk) {
#define WRITE_ALIGNED(own, NAME)                              \
    if (slot == own) {                                        \
        if (bytes == 16u) NAME##_4[address / 16u] = chunk;    \
        if (bytes == 8u) NAME##_2[address / 8u] = chunk.xy;   \
        if (bytes == 4u) NAME##_1[address / 4u] = chunk.x;    \
    }
    EACH_OUTPUT(WRITE_ALIGNED)
}

// The bits of `word` under `mask`.
void merge_word(uint slot, uint index, uint word, uint mask) {
#define MERGE_WORD(own, NAME)                       \
    if (slot == own) {                              \
        if (mask == ~0u) {                          \
            NAME##_1[index] = word;                 \
        } else if (mask != 0u) {                    \
            atomicAnd(NAME##_1[index], ~mask);      \
            atomicOr(NAME##_1[index], word & mask); \
        }                                           \
    }
    EACH_OUTPUT(MERGE_WORD)
#ifdef STAGE_WORDS
    if (slot == STAGE) atomicOr(STAGE_1[index], word & mask);
#endif
}

uvec4 read_quad(uint slot, uint index) {
    uvec4 quad = uvec4(0u);
#define READ_QUAD(own, NAME) if (slot == own) quad = NAME##_4[index];
    EACH_INPUT(READ_QUAD)
    return quad;
}

uint load_word(uint slot, uint index) { return read_word(slot, address_of(slot, 0u) / 4u + index); }

// Element `index` of an array whose elements have 1, 2 or 4 bytes.
uint load_item(uint slot, uint bytes, uint index) {
    if (bytes == 4u) return load_word(slot, index);
    uint address = address_of(slot, index * bytes);
    return read_word(slot, address / 4u) >> (address % 4u * 8u) & low_bits(8u * bytes);
}

// The bits under `mask`, from byte `offset` on. They lie within one word.
void store_bits(uint slot, uint offset, uint bits, uint mask) {
    uint address = address_of(slot, offset), skew = address % 4u * 8u;
    merge_word(slot, address / 4u, bits << skew, mask << skew);
}

void store_item(uint slot, uint bytes, uint index, uint bits) {
    if (bytes == 4u)
        merge_word(slot, address_of(slot, 4u * index) / 4u, bits, ~0u);
    else
        store_bits(slot, index * bytes, bits, low_bits(8u * bytes));
}

// `word << (32 - skew)` and `word >> (32 - skew)`, which GLSL leaves undefined for a skew of 0.
uint rest_left(uint word, uint skew) { return word << 1u << (31u - skew); }
uint rest_right(uint word, uint skew) { return word >> 1u >> (31u - skew); }

// The mask of word `i` of a chunk that has `valid` bytes.
uint valid_mask(uint i, uint valid) { return low_bits(8u * valid_items(4u * i, valid, 4u)); }

// The first `valid` of `bytes` bytes, which is 4, 8 or 16, and then zeros.
uvec4 load_unaligned(uint slot, uint offset, uint bytes, uint valid) {
    uint address = address_of(slot, offset), first = address / 4u, skew = address % 4u * 8u;
    uint end = valid == 0u ? 0u : address % 4u + valid, word = 0u;
    if (end > 0u) word = read_word(slot, first);
    uvec4 chunk = uvec4(0u);
    UNROLL for (uint i = 0u; i < 4u; ++i) {
        if (4u * i < bytes) {
            uint next = 0u;
            if (end > 4u * i + 4u) next = read_word(slot, first + i + 1u);
            chunk[i] = (word >> skew | rest_left(next, skew)) & valid_mask(i, valid);
            word = next;
        }
    }
    return chunk;
}

// The same, in one access where that is possible. The rare way is a loop, to keep the code short.
uvec4 load_chunk(uint slot, uint offset, uint bytes, uint valid) {
    uint address = address_of(slot, offset);
    uvec4 chunk = uvec4(0u);
    if (valid == bytes && (ALIGNED || address % bytes == 0u)) {
        chunk = read_aligned(slot, address, bytes);
    } else if (!ALIGNED) {
        [[dont_unroll]] for (uint left = valid; left > 0u; --left) {
            chunk = chunk << 8u | uvec4(load_item(slot, 1u, offset + left - 1u), chunk.xyz >> 24u);
        }
    }
    return chunk;
}

// The same again, for chunks that may all be misaligned, where that loop would be the rule.
uvec4 load_any_chunk(uint slot, uint offset, uint bytes, uint valid) {
    return ALIGNED ? load_chunk(slot, offset, bytes, valid)
                   : load_unaligned(slot, offset, bytes, valid);
}

// Of the first `valid` bytes, the bits under `byte_mask`.
void store_unaligned(uint slot, uint offset, uvec4 chunk, uint valid, uint byte_mask) {
    uint address = address_of(slot, offset), skew = address % 4u * 8u;
    uint carried = 0u, carried_mask = 0u;
    [[dont_unroll]] for (uint i = 0u; 4u * i < address % 4u + valid; ++i) {
        uint mask = valid_mask(i, valid) & byte_mask * EACH_BYTE;
        merge_word(slot, address / 4u + i, chunk.x << skew | carried, mask << skew | carried_mask);
        carried = rest_right(chunk.x, skew), carried_mask = rest_right(mask, skew);
        chunk = chunk.yzwx;
    }
}

void store_chunk(uint slot, uint offset, uint bytes, uvec4 chunk, uint valid) {
    uint address = address_of(slot, offset);
    if (valid == bytes && (ALIGNED || address % bytes == 0u)) {
        write_aligned(slot, address, bytes, chunk);
    } else if (!ALIGNED) {
        store_unaligned(slot, offset, chunk, valid, 0xffu);
    }
}

// A chunk that is zero past its `bytes`. The stage starts as zeros, so nothing needs a mask.
void store_to_stage(uint offset, uint bytes, uvec4 chunk) {
    uint skew = offset % 4u * 8u, carried = 0u;
    UNROLL for (uint i = 0u; i <= 4u; ++i) {
        uint word = i < 4u ? chunk[i % 4u] : 0u;
        if (4u * i < offset % 4u + bytes)
            merge_word(STAGE, offset / 4u + i, word << skew | carried, ~0u);
        carried = rest_right(word, skew);
    }
}
