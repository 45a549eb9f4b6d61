// One head of one page of the cache, and how a head is quantized
// (spec/operations/write_cache.yaml).
#pragma once
#include "functions.cuh"
#include "reduce.cuh"

template <class Byte> struct Page {
    Byte* start;

    DEVICE Page(Byte* cache, i64 page, i64 heads, int head)
        : start(cache + (page * heads + head) * (PAGE * (3 * HEAD + 8))) {}
    // The high bytes of a key, or with `low` the others.
    DEVICE Byte* key(int low, int slot) const { return start + (low * PAGE + slot) * HEAD; }
    DEVICE Byte* value(int element, int slot) const {
        return start + (2 * HEAD + element) * PAGE + slot;
    }
    DEVICE Byte* dk(int slot) const { return start + 3 * HEAD * PAGE + 4 * slot; }
    DEVICE Byte* dv(int slot) const { return dk(PAGE + slot); }
};

// write_cache.codes, for a head whose elements lie with HEAD_THREADS neighbouring lanes.
struct Quantizer {
    float amax, step;

    template <int HEAD_THREADS, int COUNT> DEVICE static Quantizer of(const float (&x)[COUNT]) {
        float amax = 0.0f;
#pragma unroll
        for (int i = 0; i < COUNT; ++i) amax = larger_or_nan(amax, fabsf(x[i]));
        amax = reduce_amax<HEAD_THREADS>(amax);
        Quantizer made = {amax, 0.0f};
        if (made.counts_as_finite())
            made.step = floored(amax / float(PAGED_ATTENTION_LIMIT), PAGED_ATTENTION_FACTOR_FLOOR);
        return made;
    }

    DEVICE bool counts_as_finite() const { return amax < PAGED_ATTENTION_AMAX_CEILING; }

    // Four codes plus OFFSET, with FRACTION steps to each of `step`, in the low bits of words.
    template <int FRACTION, int OFFSET> DEVICE void round(u32 (&words)[4], const float* x) const {
        const float scale = float(PAGED_ATTENTION_LIMIT * FRACTION) / amax;
#pragma unroll
        for (int i = 0; i < 4; ++i) words[i] = __float_as_uint(x[i] * scale + (ROUNDER + OFFSET));
    }

    // Four elements of v.
    DEVICE u32 bytes(const float* x) const {
        u32 words[4];
        round<1, 0>(words, x);
        return step > 0.0f ? low_bytes(words) : 0;
    }

    // Four elements of q or k, as their high and their low bytes.
    DEVICE void split(u32& high, u32& low, const float* x) const {
        u32 words[4];
        round<256, 128>(words, x);
        split_bytes(high, low, words);
        high = step > 0.0f ? high : 0, low = step > 0.0f ? low ^ 0x80808080 : 0;
    }
};
