// The types that the generated preamble and the kernels share. No toolkit header is used, so NVRTC
// is all that compiling needs.
#pragma once

using u8 = unsigned char;
using i8 = signed char;
using u16 = unsigned short;
using u32 = unsigned int;
using i64 = long long;
using u64 = unsigned long long;

// 16-bit floats are only stored. All arithmetic is in f32.
struct F16 {
    u16 bits;
};
struct BF16 {
    u16 bits;
};
// The type of an operand that a call does not have.
struct Absent {};

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;

#define DEVICE __device__ __forceinline__

constexpr u32 ALL_LANES = 0xffffffff;

template <class T> DEVICE constexpr T ceil_div(T a, int b) { return (a + b - 1) / b; }
template <class T> DEVICE constexpr T smaller(T a, T b) { return a < b ? a : b; }
template <class T> DEVICE constexpr T larger(T a, T b) { return a > b ? a : b; }

// `Piece` of the spec, with its lanes as the first one's bit and a step.
template <int BYTE, int COUNT, int BITS, int LANES, int LANE_BIT, int LANE_STEP, int RUN, int FIRST,
          int SHIFT>
struct Piece {
    static constexpr int byte = BYTE, count = COUNT, bits = BITS, lanes = LANES, run = RUN;
    static constexpr int first = FIRST, shift = SHIFT;
    static constexpr int width = BITS < 8 ? 1 : BITS / 8;
    static constexpr u32 mask = BITS == 32 ? ~0u : (1u << BITS % 32) - 1;

    DEVICE static constexpr u32 byte_of(u32 i) {
        return BYTE + (i / (RUN * LANES) * RUN + i % RUN) * width;
    }
    DEVICE static constexpr int bit_of(u32 i) {
        return LANE_BIT + int(i / RUN % LANES) * LANE_STEP;
    }
};

// A field of the format. With no pieces, its plane is a plain array of T.
// ELEMS is the elements per value, and 0 for a whole row or tensor.
template <class T, int BITS, int ELEMS, int RECORD_VALUES, int RECORD_BYTES, class... PIECES>
struct Field {
    using Value = T;
    static constexpr bool present = !same<T, Absent>, packed = sizeof...(PIECES) > 0;
    static constexpr int bits = BITS, elems = ELEMS;
    static constexpr int record_values = RECORD_VALUES, record_bytes = RECORD_BYTES;

    template <class Visit> DEVICE static void each_piece(Visit visit) { (visit(PIECES{}), ...); }
};
using NoField = Field<Absent, 0, 1, 1, 0>;

// The floats that a folded product starts from. `other` is the change that a norm adds to x first,
// or the up projection that a gate multiplies.
struct Source {
    const u8 *x, *other, *weight;
    u8* sum;
    i64 x_stride, other_stride, eps_bits;
};
