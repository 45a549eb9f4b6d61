// The casts that map items to items. CAST names the struct to use.
//
// Each turns FIRST bytes of one input, and SECOND of another if it has one, into RESULT bytes of
// output. Missing input reads as zero, and output past the end is not stored. A thread takes CHUNKS
// such pieces, and asks for all their bytes before it uses any.
#include "floats.cuh"
#include "memory.cuh"

static_assert(CAST_FILL == 0, "load_chunk fills with zeros");

struct Arguments {
    const u8 *first, *second;
    u8* out;
    i64 first_bytes, second_bytes, out_bytes;
};

// Zero-extends, or keeps the low bits: extend_to_u8, extend_to_u16 and compact_to_u4.
template <int FROM_BITS, int TO_BITS> struct Resize {
    static constexpr int ITEMS = 128 / larger(FROM_BITS, TO_BITS);
    static constexpr int FIRST = ITEMS * FROM_BITS / 8, SECOND = 0, RESULT = ITEMS * TO_BITS / 8;

    DEVICE static void apply(Chunk<RESULT>& out, const Chunk<FIRST>& codes) {
#pragma unroll
        for (int i = 0; i < ITEMS; ++i)
            out.template put<TO_BITS>(i, codes.template get<FROM_BITS>(i));
    }
};

template <int BITS> struct Interleave {
    static constexpr int FIRST = 8, SECOND = 8, RESULT = 16;

    DEVICE static void apply(Chunk<RESULT>& out, const Chunk<FIRST>& a, const Chunk<SECOND>& b) {
#pragma unroll
        for (int i = 0; i < 8 * FIRST / BITS; ++i) {
            out.template put<BITS>(2 * i, a.template get<BITS>(i));
            out.template put<BITS>(2 * i + 1, b.template get<BITS>(i));
        }
    }
};

// Without zeros there are no second bytes, so they read as +0.
template <class Zero> struct FuseScalesAndZeros {
    static constexpr int ITEMS = 4, FIRST = 2 * ITEMS, SECOND = sizeof(Zero) * ITEMS,
                         RESULT = 4 * ITEMS;

    DEVICE static void apply(Chunk<RESULT>& out, const Chunk<FIRST>& scales,
                             const Chunk<SECOND>& zeros) {
#pragma unroll
        for (int i = 0; i < ITEMS; ++i) {
            const float scale = upcast<F16>(scales.template get<16>(i));
            const float zero = upcast<Zero>(zeros.template get<8 * sizeof(Zero)>(i));
            out.word[i] = downcast<F16>(scale) | downcast<F16>(-zero * scale) << 16;
        }
    }
};

template <int BIAS_DIFFERENCE, int LARGEST> struct AdjustExponents {
    static constexpr int FIRST = 16, SECOND = 0, RESULT = 16;

    DEVICE static void apply(Chunk<RESULT>& out, const Chunk<FIRST>& exponents) {
#pragma unroll
        for (int i = 0; i < FIRST; ++i) {
            const int exponent = int(exponents.template get<8>(i)) - BIAS_DIFFERENCE;
            out.template put<8>(i, smaller(larger(exponent, 0), LARGEST));
        }
    }
};

template <class Cast> DEVICE void run(const Arguments& a) {
    constexpr int FIRST = Cast::FIRST, SECOND = larger(Cast::SECOND, 4), RESULT = Cast::RESULT;
    const auto piece = [](int c) { return (i64(blockIdx.x) * CHUNKS + c) * THREADS + threadIdx.x; };
    Chunk<FIRST> first[CHUNKS];
    Chunk<SECOND> second[CHUNKS];
#pragma unroll
    for (int c = 0; c < CHUNKS; ++c) {
        const i64 at = piece(c) * FIRST, other = piece(c) * SECOND;
        first[c] = load_chunk<FIRST>(a.first + at, valid_items(at, a.first_bytes, FIRST));
        if constexpr (Cast::SECOND > 0) {
            second[c] =
                load_chunk<SECOND>(a.second + other, valid_items(other, a.second_bytes, SECOND));
        }
    }
#pragma unroll
    for (int c = 0; c < CHUNKS; ++c) {
        Chunk<RESULT> out{};
        if constexpr (Cast::SECOND > 0) Cast::apply(out, first[c], second[c]);
        if constexpr (Cast::SECOND == 0) Cast::apply(out, first[c]);
        const i64 at = piece(c) * RESULT;
        store_chunk(a.out + at, out, valid_items(at, a.out_bytes, RESULT));
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) cast(const Arguments a) {
    static_assert(CAST::RESULT == PIECE_BYTES, "the grid was sized for this");
    run<CAST>(a);
}
