// Runs the CPU backend's programs for tools/cpu/emulated.py, which writes to its standard input.
// Each buffer ends at a page that cannot be touched.
#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

enum { FIND = 1, PLACE, RUN };
enum { MOST_BUFFERS = 32, HELPERS = 6, GUARD_BYTES = 1 << 16 };

static struct {
    char *mapping, *data;
    int64_t mapped, size;
} placed[MOST_BUFFERS];
static int placed_count;
static void (*run)(void*, int (*)(void)), (*serve)(int64_t, int (*)(void));
static sem_t wakers[HELPERS + 1];

static void receive(void* into, int64_t size) {
    if (fread(into, 1, size, stdin) != (size_t)size) exit(0);
}

static int64_t word(void) {
    int64_t value;
    receive(&value, sizeof value);
    return value;
}

static char* message(void) {
    const int64_t size = word();
    char* bytes = calloc(size + 8, 1);  // Zeros end a string, and a program.
    receive(bytes, size);
    return bytes;
}

static void* find(const char* path, const char* name) {
    void *library = dlopen(path, RTLD_NOW), *found = library ? dlsym(library, name) : NULL;
    if (!found) fprintf(stderr, "%s\n", dlerror()), exit(1);
    return found;
}

static void* place(int64_t size) {
    const int64_t room = (size + GUARD_BYTES - 1) / GUARD_BYTES * GUARD_BYTES;
    const int64_t mapped = room + 2 * GUARD_BYTES;
    char* mapping = mmap(NULL, mapped, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    char* data = mapping + GUARD_BYTES + room - size;
    mprotect(mapping + GUARD_BYTES, room, PROT_READ | PROT_WRITE);
    receive(data, size);
    placed[placed_count++] = (__typeof__(*placed)){mapping, data, mapped, size};
    return data;
}

static void* help(void* number) {
    while (!sem_wait(&wakers[(int64_t)number])) serve((int64_t)number, sched_yield);
    return NULL;
}

// The argument is the library of pool.c.
int main(int count, char** arguments) {
    run = find(arguments[1], "run"), serve = find(arguments[1], "serve");
    for (int64_t number = 1; number <= HELPERS; ++number) {
        pthread_t thread;
        sem_init(&wakers[number], 0, 0);
        pthread_create(&thread, NULL, help, (void*)number);
    }
    for (;; fflush(stdout)) {
        const int64_t command = word();
        if (command == RUN) {
            const int64_t threads = word();
            char* program = message();
            for (int number = 1; number < threads && number <= HELPERS; ++number) {
                int waiting;
                sem_getvalue(&wakers[number], &waiting);
                if (!waiting) sem_post(&wakers[number]);
            }
            run(program, sched_yield);
            free(program);
            for (int i = 0; i < placed_count; ++i) {
                fwrite(placed[i].data, 1, placed[i].size, stdout);
                munmap(placed[i].mapping, placed[i].mapped);
            }
            placed_count = 0;
        } else {
            char *path = command == FIND ? message() : NULL, *name = path ? message() : NULL;
            void* address = path ? find(path, name) : place(word());
            fwrite(&address, sizeof address, 1, stdout);
            free(path), free(name);
        }
    }
}
