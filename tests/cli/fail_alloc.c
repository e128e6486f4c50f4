/* Preloaded, it fails an allocation. Most allocations repeat others, so it counts only places: those whose
 * nearest callers it has not seen before.
 *
 *     FAIL_ALLOC_PLACE    the place at which to fail, from 1. With 0 it prints how many there were
 *     FAIL_ALLOC_FOREVER  if set, all later allocations fail too
 *     FAIL_ALLOC_SPARED   the names of libraries within which nothing fails */
#include <dlfcn.h>
#include <errno.h>
#include <execinfo.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/random.h"

enum { CALLERS = 9, ALL_CALLERS = 40, SLOTS = 1 << 20 };

void *system_malloc(size_t size) __asm__("__libc_malloc");
void *system_calloc(size_t count, size_t size) __asm__("__libc_calloc");
void *system_realloc(void *memory, size_t size) __asm__("__libc_realloc");

static atomic_bool seen[SLOTS], failed;
static atomic_long places;
static long chosen;
static const char *spared;
static bool started, forever;
static _Thread_local bool inside __attribute__((tls_model("initial-exec")));

__attribute__((constructor)) static void start(void)
{
    const char *place = getenv("FAIL_ALLOC_PLACE");
    chosen = place ? atol(place) : 0;
    spared = getenv("FAIL_ALLOC_SPARED");
    forever = getenv("FAIL_ALLOC_FOREVER");
    backtrace(&(void *){0}, 1); /* the first call loads a library */
    started = true;
}

__attribute__((destructor)) static void finish(void)
{
    if (!chosen)
        dprintf(STDERR_FILENO, "places: %ld\n", atomic_load(&places));
}

static bool is_new(void)
{
    void *callers[CALLERS];
    int count = backtrace(callers, CALLERS);
    return !atomic_exchange(&seen[hash_bytes(0, callers, count * sizeof *callers) % SLOTS], true);
}

static bool is_listed(const char *path)
{
    const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;
    return memmem(spared, strlen(spared), name, strcspn(name, "."));
}

static bool is_spared(void)
{
    void *callers[ALL_CALLERS];
    Dl_info found;
    for (int i = 0, count = spared ? backtrace(callers, ALL_CALLERS) : 0; i < count; i++)
        if (dladdr(callers[i], &found) && is_listed(found.dli_fname))
            return true;
    return false;
}

static bool refuses(void)
{
    if (!started || inside)
        return false;
    inside = true;
    bool refused = failed ? forever && !is_spared() : is_new() && !is_spared() && ++places == chosen;
    if (refused) {
        void *callers[ALL_CALLERS];
        if (!atomic_exchange(&failed, true))
            backtrace_symbols_fd(callers, backtrace(callers, ALL_CALLERS), STDERR_FILENO);
        errno = ENOMEM;
    }
    inside = false;
    return refused;
}

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name) */
void *malloc(size_t size)
{
    return refuses() ? NULL : system_malloc(size);
}

void *calloc(size_t count, size_t size)
{
    return refuses() ? NULL : system_calloc(count, size);
}

void *realloc(void *memory, size_t size)
{
    return refuses() ? NULL : system_realloc(memory, size);
}

void *mmap(void *start, size_t size, int protection, int flags, int descriptor, off_t offset)
{
    long address = refuses() ? -1 : syscall(SYS_mmap, start, size, protection, flags, descriptor, offset);
    return (void *)address; /* NOLINT(performance-no-int-to-ptr) */
}
/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */
