// Hopper's own instructions: barriers in shared memory, bulk copies, and MMAs by a warpgroup.
#pragma once

DEVICE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// A phase ends once `arrivals` threads have arrived, and all the bytes announced have too.
struct Barrier {
    u64 state;

    DEVICE void init(int arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                     "r"(arrivals));
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    DEVICE void arrive() {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this))
                     : "memory");
    }
    DEVICE void arrive_expecting(u32 bytes) {
        asm volatile(
            "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
            "r"(bytes)
            : "memory");
    }
    // For the end of the phase with this parity. A new barrier counts as past one of parity 1.
    DEVICE void wait(u32 parity) {
        asm volatile(
            "{.reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
            "@!done bra AGAIN;}" ::"r"(shared_address(this)),
            "r"(parity)
            : "memory");
    }
};

// Where a thread is in a ring of STAGES stages. It goes on from one job to the next.
struct Turn {
    u32 stage = 0, parity = 0;

    DEVICE void advance() {
        if (++stage == STAGES) stage = 0, parity ^= 1;
    }
};

// Between a thread's stores or copies to shared memory, and the barrier after which MMAs read them.
DEVICE void show_stores_to_mmas() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Addresses and size are multiples of 16. The bytes count as arrived at `barrier`.
DEVICE void start_bulk_copy(u8* to, const u8* from, u32 bytes, Barrier& barrier) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
            "r"(shared_address(to)),
        "l"(from), "r"(bytes), "r"(shared_address(&barrier))
        : "memory");
}

DEVICE void start_bulk_copy(u8* to, const u8* from, u32 bytes, Barrier& barrier, u64 policy) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        "[%0], [%1], %2, [%3], %4;" ::"r"(shared_address(to)),
        "l"(from), "r"(bytes), "r"(shared_address(&barrier)), "l"(policy)
        : "memory");
}

// All warps of a warpgroup change how many registers each of their threads has.
template <int COUNT> DEVICE void give_up_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT> DEVICE void take_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// An MMA's operands in shared memory are placed by their chunks of 16 bytes.
DEVICE u32 chunk_of(const u8* pointer) { return shared_address(pointer) / 16 % (1 << 14); }

// Describes rows of 128 bytes from a multiple of 1024 on, in which chunk c of row r is stored at
// chunk c ^ r % 8.
DEVICE u64 swizzled_rows(u32 chunk) {
    constexpr u64 SWIZZLE_128 = 1ull << 62, EIGHT_ROWS_APART = u64(1024 / 16) << 32;
    return SWIZZLE_128 | EIGHT_ROWS_APART | chunk;
}

// Describes units of 8 rows by one chunk. The rows' next chunks follow at once, and the next 8 rows
// after 512 bytes.
DEVICE u64 plain_units(u32 chunk) {
    constexpr u32 UNITS_APART = 128 / 16 << 16;
    return u64(512 / 16) << 32 | chunk + UNITS_APART;
}

// Between writing an MMA's registers and starting it.
DEVICE void open_mma_group() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void close_mma_group() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all but the NEWEST groups.
template <int NEWEST> DEVICE void wait_for_mmas() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(NEWEST) : "memory");
}

// Keeps the compiler from moving a use of these registers across an asynchronous MMA.
template <class T, int COUNT> DEVICE void pin(T (&registers)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) asm volatile("" : "+r"(registers[i])::"memory");
}

// sums = a (64 x 32) * b (32 x 2 COUNT), plus sums if `adds`, in signed bytes. Each warp has 16
// rows of `a` and of `sums`, laid out as in dots.cuh for each 8 tokens. PTX wants every register by
// name.
#define SUMS_8(i)                                                                              \
    "+r"(sums[i]), "+r"(sums[i + 1]), "+r"(sums[i + 2]), "+r"(sums[i + 3]), "+r"(sums[i + 4]), \
        "+r"(sums[i + 5]), "+r"(sums[i + 6]), "+r"(sums[i + 7])
#define SUMS_16(i) SUMS_8(i), SUMS_8(i + 8)
#define SUMS_32(i) SUMS_16(i), SUMS_16(i + 16)
#define SUMS_64(i) SUMS_32(i), SUMS_32(i + 32)
#define TEN(d)                                                                               \
    ", %" #d "0, %" #d "1, %" #d "2, %" #d "3, %" #d "4, %" #d "5, %" #d "6, %" #d "7, %" #d \
    "8, %" #d "9"
#define NAMES_10 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9"
#define NAMES_30 NAMES_10 TEN(1) TEN(2)
#define NAMES_60 NAMES_30 TEN(3) TEN(4) TEN(5)
#define NAMES_110 NAMES_60 TEN(6) TEN(7) TEN(8) TEN(9) TEN(10)
#define NAMES_120 NAMES_110 TEN(11)
#define MMA_TEXT(tokens, left, names, operands, adds_name)                                    \
    "{.reg .pred adds; setp.ne.b32 adds, " adds_name                                          \
    ", 0;"                                                                                    \
    "wgmma.mma_async.sync.aligned.m64n" #tokens "k32.s32." #left ".s8 {" names "}, " operands \
    ", adds;}"
#define MMA(tokens, names, operands, adds_name, ...)              \
    asm volatile(MMA_TEXT(tokens, s8, names, operands, adds_name) \
                 : __VA_ARGS__                                    \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(adds)))

template <int COUNT>
DEVICE void start_mma(int (&sums)[COUNT], const u32 (&a)[4], u64 b, bool adds) {
    static_assert(COUNT == 8 || COUNT == 16 || COUNT == 32 || COUNT == 64 || COUNT == 128);
    if constexpr (COUNT == 8)
        MMA(16, "%0, %1, %2, %3, %4, %5, %6, %7", "{%8, %9, %10, %11}, %12", "%13", SUMS_8(0));
    if constexpr (COUNT == 16)
        MMA(32, NAMES_10 ", %10, %11, %12, %13, %14, %15", "{%16, %17, %18, %19}, %20", "%21",
            SUMS_16(0));
    if constexpr (COUNT == 32)
        MMA(64, NAMES_30 ", %30, %31", "{%32, %33, %34, %35}, %36", "%37", SUMS_32(0));
    if constexpr (COUNT == 64)
        MMA(128, NAMES_60 ", %60, %61, %62, %63", "{%64, %65, %66, %67}, %68", "%69", SUMS_64(0));
    if constexpr (COUNT == 128)
        MMA(256, NAMES_120 ", %120, %121, %122, %123, %124, %125, %126, %127",
            "{%128, %129, %130, %131}, %132", "%133", SUMS_64(0), SUMS_64(64));
}

// The same, with `a` in shared memory too.
#define SHARED_MMA(tokens, names, operands, adds_name, ...)       \
    asm volatile(MMA_TEXT(tokens, s8, names, operands, adds_name) \
                 : __VA_ARGS__                                    \
                 : "l"(a), "l"(b), "r"(int(adds)))

template <int COUNT> DEVICE void start_mma(int (&sums)[COUNT], u64 a, u64 b, bool adds) {
    static_assert(COUNT == 32 || COUNT == 64 || COUNT == 112 || COUNT == 128);
    if constexpr (COUNT == 32) SHARED_MMA(64, NAMES_30 ", %30, %31", "%32, %33", "%34", SUMS_32(0));
    if constexpr (COUNT == 64)
        SHARED_MMA(128, NAMES_60 ", %60, %61, %62, %63", "%64, %65", "%66", SUMS_64(0));
    if constexpr (COUNT == 112)
        SHARED_MMA(224, NAMES_110 ", %110, %111", "%112, %113", "%114", SUMS_64(0), SUMS_32(64),
                   SUMS_16(96));
    if constexpr (COUNT == 128)
        SHARED_MMA(256, NAMES_120 ", %120, %121, %122, %123, %124, %125, %126, %127", "%128, %129",
                   "%130", SUMS_64(0), SUMS_64(64));
}

// With unsigned bytes in `a`.
DEVICE void start_unsigned_mma(int (&sums)[32], const u32 (&a)[4], u64 b, bool adds) {
    asm volatile(MMA_TEXT(64, u8, NAMES_30 ", %30, %31", "{%32, %33, %34, %35}, %36", "%37")
                 : SUMS_32(0)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(adds)));
}
