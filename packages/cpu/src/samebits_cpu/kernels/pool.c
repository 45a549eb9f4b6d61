// Runs a program, which is a list of launches, on the caller's thread and on those that help.
//
// The helpers are Python threads inside `serve`, so nothing here needs a C library. The caller
// never waits for a helper to arrive, only for the tasks that one has taken.
#include "vectors.h"

#define LOAD(place) __atomic_load_n(&(place), __ATOMIC_ACQUIRE)
#define STORE(place, value) __atomic_store_n(&(place), value, __ATOMIC_RELEASE)

// A spinning thread offers its core this often, in case there are more threads than cores.
#define SPINS_PER_YIELD 256
// With no program under way, a helper goes back to sleep after so many, which is about 1 ms.
#define IDLE_SPINS 20000

typedef struct {
    void (*kernel)(const void*, i64, i64);
    i64 items, task_items, threads, words;
    i64 arguments[];
} Launch;

typedef void (*Yield)(void);

static struct {
    _Alignas(128) i64 untaken;
    i64 threads, tasks;
    const Launch* launch;
    _Alignas(128) i64 done;
    _Alignas(128) i64 busy;
} pool;

// Another library may have set the thread to flush subnormals, or to round another way.
#ifdef __x86_64__
#define IEEE_MODE 0x1f80
static u64 swap_float_mode(u64 mode) {
    const u32 before = __builtin_ia32_stmxcsr();
    __builtin_ia32_ldmxcsr(mode);
    return before;
}
static void relax(void) { __builtin_ia32_pause(); }
#else
#define IEEE_MODE 0
static u64 swap_float_mode(u64 mode) {
    u64 before;
    __asm__ volatile("mrs %0, fpcr\n msr fpcr, %1" : "=&r"(before) : "r"(mode) : "memory");
    return before;
}
static void relax(void) { __asm__ volatile("isb"); }
#endif

static void spin(i64 count, Yield yield) { count % SPINS_PER_YIELD ? relax() : yield(); }

// The launch is read only once a task of it is taken, since it cannot end before that task does.
static bool take_task(void) {
    i64 untaken = LOAD(pool.untaken);
    do {
        if (!untaken) return false;
    } while (!__atomic_compare_exchange_n(&pool.untaken, &untaken, untaken - 1, true,
                                          __ATOMIC_ACQUIRE, __ATOMIC_ACQUIRE));
    const Launch* launch = pool.launch;
    const i64 first = (pool.tasks - untaken) * launch->task_items;
    launch->kernel(launch->arguments, first, MIN(first + launch->task_items, launch->items));
    __atomic_fetch_add(&pool.done, 1, __ATOMIC_RELEASE);
    return true;
}

// Helper `number`, from 1 up, works here until there has been nothing to do for a while.
EXPORT void serve(i64 number, Yield yield) {
    const u64 mode = swap_float_mode(IEEE_MODE);
    for (i64 spins = 1, idle = 0; idle < IDLE_SPINS; spin(spins++, yield)) {
        const bool wanted = number < LOAD(pool.threads);
        while (wanted && take_task()) spins = 1;
        idle = wanted && LOAD(pool.busy) ? 0 : idle + 1;
    }
    swap_float_mode(mode);
}

static void share(const Launch* launch, Yield yield) {
    const i64 tasks = ceil_div(launch->items, launch->task_items);
    pool.launch = launch, pool.tasks = tasks;
    STORE(pool.done, 0);
    STORE(pool.threads, launch->threads);
    STORE(pool.untaken, tasks);
    while (take_task()) continue;
    for (i64 spins = 1; LOAD(pool.done) < tasks; ++spins) spin(spins, yield);
}

// The program ends with a null kernel. A caller that finds the helpers taken works alone.
EXPORT void run(const Launch* launch, Yield yield) {
    const u64 mode = swap_float_mode(IEEE_MODE);
    bool has_helpers = false;
    for (; launch->kernel; launch = (const Launch*)(launch->arguments + launch->words)) {
        const bool divides = launch->items > launch->task_items;
        if (divides && !has_helpers)
            has_helpers = !__atomic_exchange_n(&pool.busy, 1, __ATOMIC_ACQUIRE);
        if (divides && has_helpers)
            share(launch, yield);
        else
            launch->kernel(launch->arguments, 0, launch->items);
    }
    if (has_helpers) STORE(pool.busy, 0);
    swap_float_mode(mode);
}

// For the child of a fork, which may have copied a program under way, but none of its threads.
EXPORT void reset(void) { pool.untaken = pool.busy = 0; }

#ifdef __x86_64__
// eax, ebx, ecx and edx of a leaf, and the registers that the system saves.
EXPORT void cpuid(i64 leaf, u32 found[4]) {
    __asm__("cpuid"
            : "=a"(found[0]), "=b"(found[1]), "=c"(found[2]), "=d"(found[3])
            : "a"((u32)leaf), "c"(0));
}

EXPORT u32 saved_state(void) {
    u32 low, high;
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
}
#endif
