// The instructions that are written as PTX. Hopper's own are in hopper.cuh.
#pragma once

constexpr int WARPGROUP = 4 * WARP;

DEVICE float f16_to_f32(u16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

// Two floats rounded to nearest even, `low` in the low half. A NaN may come out as any NaN.
DEVICE u32 round_to_f16_pair(float low, float high) {
    u32 pair;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
#else
    asm("{.reg .b16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b};}"
        : "=r"(pair)
        : "f"(low), "f"(high));
#endif
    return pair;
}

// The same for bf16, except that a NaN may come out as anything.
DEVICE u32 round_to_bf16_pair(float low, float high) {
#if __CUDA_ARCH__ >= 800
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    return pair;
#else
    // Adding just under half, plus the last kept bit, rounds to nearest even.
    const u32 a = __float_as_uint(low), b = __float_as_uint(high);
    return (a + 0x7fff + (a >> 16 & 1)) >> 16 | ((b + 0x7fff + (b >> 16 & 1)) & 0xffff0000);
#endif
}

// Four of the eight bytes of (high, low), picked by the low four nibbles of `selector`, each 0
// to 7.
DEVICE u32 pick_bytes(u32 low, u32 high, u32 selector) {
    u32 picked;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(low), "r"(high), "r"(selector));
    return picked;
}

// The low byte of each of four words.
DEVICE u32 low_bytes(const u32 (&words)[4]) {
    return pick_bytes(pick_bytes(words[0], words[1], 0x40), pick_bytes(words[2], words[3], 0x40),
                      0x5410);
}

// Their second bytes too.
DEVICE void split_bytes(u32& high, u32& low, const u32 (&words)[4]) {
    const u32 first = pick_bytes(words[0], words[1], 0x5140),
              second = pick_bytes(words[2], words[3], 0x5140);
    low = pick_bytes(first, second, 0x5410), high = pick_bytes(first, second, 0x7632);
}

// A NaN if either is one.
DEVICE float larger_or_nan(float a, float b) {
#if __CUDA_ARCH__ >= 800
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
#else
    return a != a || a > b ? a : b;
#endif
}

// The smaller int16 in each half. From Hopper on.
DEVICE u32 smaller_pair(u32 a, u32 b) {
#if __CUDA_ARCH__ >= 900
    asm("min.s16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
#endif
    return a;
}

// Two floats as E4M3, rounded to nearest even and clamped, `low` in the low byte. From sm_89 on.
DEVICE u32 round_to_e4m3_pair(float low, float high) {
    u16 pair = 0;
#if __CUDA_ARCH__ >= 890
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(low), "f"(high));
#endif
    return pair;
}

// `sum` plus the dot product of four signed bytes.
DEVICE int dot4(u32 a, u32 b, int sum) {
    asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
    return sum;
}

// sums += a (16 x 32) * b (32 x 8), in signed bytes, on tensor cores. dots.cuh gives the layout.
DEVICE void mma_16x8x32(int (&sums)[4], const u32 (&a)[4], const u32 (&b)[2]) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// The same two, where the bytes of `a` are unsigned.
DEVICE int dot4_unsigned(u32 a, u32 b, int sum) {
    asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
    return sum;
}

DEVICE void mma_16x8x32_unsigned(int (&sums)[4], const u32 (&a)[4], const u32 (&b)[2]) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// And where those of `b` are.
DEVICE void mma_16x8x32_by_unsigned(int (&sums)[4], const u32 (&a)[4], const u32 (&b)[2]) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.u8.s32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// Where x tiles keep a token's factor or ratio. With x as `b`, lane 4g + t has the sums of tokens
// 2t and 2t + 1 of each 8. In this order, one load brings it the values of four.
DEVICE int place_of_token(int token) {
    return token / 16 * 16 + token % 8 / 2 * 4 + token / 8 % 2 * 2 + token % 2;
}

// Lane 8i + g names row g of matrix i, 16 bytes of shared memory. Lane 4g + t gets word t of each.
DEVICE void load_matrices(u32 (&b)[2], u32 (&next_b)[2], const u8* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(b[0]), "=r"(b[1]), "=r"(next_b[0]), "=r"(next_b[1])
                 : "r"(u32(__cvta_generic_to_shared(row)))
                 : "memory");
}

// Of an 8 x 8 matrix of 16-bit items, in which lane 4g + t has items 2t and 2t + 1 of row g.
DEVICE u32 transposed(u32 pair) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
}

// Two E4M3 codes as f16. Exact, but a NaN may come out as anything.
DEVICE u32 e4m3_to_f16_pair(u16 codes) {
    u32 pair;
#if __CUDA_ARCH__ >= 890
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(codes));
#else
    // With its exponent in the low four bits of an f16's, a code is its level over 256.
    const u32 high = pick_bytes(codes, 0, 0x1404);
    pair = (high & 0x7f007f00) >> 1 | (high & 0x80008000);
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x5c005c00));
#endif
    return pair;
}

// a * b + c in each half, rounded once.
DEVICE u32 fused_f16_pair(u32 a, u32 b, u32 c) {
    asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
    return c;
}

// sum + a * b, only for a product that needs no rounding: one fused step then gives the bits of the
// two. The tests refuse any f32 fma whose line lacks this remark, or that of the division below.
DEVICE float add_exact_product(float sum, float a, float b) {
    asm("fma.rn.f32 %0, %1, %2, %0; // exact" : "+f"(sum) : "f"(a), "f"(b));
    return sum;
}

// a / b, correctly rounded, for a b from 1 to 2^100 and a finite a. Where the quotient is below
// 2^-100, it is only near. These are the steps of `/`, without its branch for other ranges, which
// keeps neighbouring divisions from overlapping.
DEVICE float divide_in_range(float a, float b) {
    float q;
    asm("{.reg .f32 minus, r, e; neg.f32 minus, %2;\n"
        "rcp.approx.ftz.f32 r, %2; // division\n"
        "fma.rn.f32 e, minus, r, 0f3F800000; fma.rn.f32 r, r, e, r; // division\n"
        "mul.rn.f32 %0, %1, r; fma.rn.f32 e, minus, %0, %1; fma.rn.f32 %0, e, r, %0; // division\n}"
        : "=&f"(q)
        : "f"(a), "f"(b));
    return q;
}

// Like __syncthreads, for COUNT threads that agree on a number from 1 to 15.
template <int COUNT> DEVICE void named_barrier(int number) {
    asm volatile("bar.sync %0, %1;" ::"r"(number), "n"(COUNT) : "memory");
}

// Only a hint, and so safe before `wait_for_previous_kernel`.
DEVICE void prefetch(const u8* line) { asm volatile("prefetch.global.L2 [%0];" ::"l"(line)); }

// For bytes that are read once. L2 then keeps what is read again, the kernels' own code included.
DEVICE u64 evict_first() {
    u64 policy = 0;
#if __CUDA_ARCH__ >= 800
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
#endif
    return policy;
}

// Copies 16 aligned bytes to shared memory: from Ampere on, in the background and bypassing L1.
DEVICE void start_copy(u8* to, const u8* from) {
#if __CUDA_ARCH__ >= 800
    const u32 address = __cvta_generic_to_shared(to);
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(from) : "memory");
#else
    *(uint4*)to = *(const uint4*)from;
#endif
}

// 16 aligned bytes that are not needed again. The rest of the line follows into L2.
DEVICE uint4 load_once(const u8* from) {
#if __CUDA_ARCH__ >= 800
    uint4 v;
    asm volatile("ld.global.L2::cache_hint.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(from), "l"(evict_first()));
    return v;
#else
    return *(const uint4*)from;
#endif
}

// Makes one group of the copies started since the last call.
DEVICE void close_copy_group() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for this thread's copies, but for the NEWEST groups.
template <int NEWEST> DEVICE void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_group %0;" ::"n"(NEWEST) : "memory");
#endif
}

// From Hopper on, a kernel that is launched as a dependent may start before the one ahead of it
// ends. Until `wait_for_previous_kernel` returns, it must touch nothing that this one touches.
DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
