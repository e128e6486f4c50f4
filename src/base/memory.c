#include "base/memory.h"

#include <stdalign.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "base/memory_tracker.h"
#include "base/oom.h"
#include "base/system.h"

/* The address sanitizer takes a block for one allocation, unless it is told of gaps between the parts. */
#ifdef YOKE_ADDRESS_SANITIZER
#include <sanitizer/asan_interface.h>
enum { ARENA_GAP = alignof(max_align_t) };
#else
#define ASAN_POISON_MEMORY_REGION(start, size) (void)0
#define ASAN_UNPOISON_MEMORY_REGION(start, size) (void)0
enum { ARENA_GAP = 0 };
#endif

enum { ARENA_BLOCK = 64 << 10 };

struct arena_block {
    struct arena_block *previous;
    size_t used, capacity;
    alignas(max_align_t) char data[];
};

static bool fits(size_t count, size_t size)
{
    return size == 0 || count <= PTRDIFF_MAX / 2 / size;
}

static _Thread_local size_t ooms;

static _Thread_local struct {
    void (*run)(void *context);
    void *context;
} pending_cleanup;

void oom_set_cleanup(void (*cleanup)(void *context), void *context)
{
    pending_cleanup.run = cleanup;
    pending_cleanup.context = context;
}

void oom_run_cleanup(void)
{
    if (pending_cleanup.run)
        pending_cleanup.run(pending_cleanup.context);
}

size_t oom_count(void)
{
    return ooms;
}

static void *out_of_memory(size_t count, size_t size)
{
    ooms++;
    error_set("out of memory: cannot allocate %.0f bytes", (double)count * (double)size);
    return NULL;
}

void *allocate(size_t count, size_t size)
{
    void *memory =
        fits(count, size) && memory_may_allocate(count * size) ? calloc(larger(count * size, 1), 1) : NULL;
    return memory ? memory_charge(memory) : out_of_memory(count, size);
}

void deallocate(void *memory)
{
    memory_refund(memory);
    free(memory);
}

char *format_text(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    char *text;
    int length = vasprintf(&text, format, arguments);
    va_end(arguments);
    return length >= 0 ? memory_charge(text) : out_of_memory(strlen(format), 1);
}

bool reserve(void *items, size_t *capacity, size_t needed, size_t item_size)
{
    if (needed <= *capacity)
        return true;
    size_t count = larger(needed, larger(*capacity * 2, 8));
    if (!fits(count, item_size) || !memory_may_allocate(count * item_size))
        return out_of_memory(count, item_size);
    void *before;
    memcpy(&before, items, sizeof before);
    memory_refund(before);
    void *memory = realloc(before, larger(count * item_size, 1));
    if (!memory) {
        memory_charge(before);
        return out_of_memory(count, item_size);
    }
    memory_charge(memory);
    memcpy(items, &memory, sizeof memory);
    *capacity = count;
    return true;
}

void *arena_allocate(struct arena *arena, size_t count, size_t size)
{
    if (!fits(count, size))
        return out_of_memory(count, size);
    size_t bytes = round_up(count * size, alignof(max_align_t));
    struct arena_block *block = arena->last;
    if (!block || block->capacity - block->used < bytes + ARENA_GAP) {
        size_t capacity = larger(bytes + ARENA_GAP, ARENA_BLOCK);
        block = allocate(1, sizeof *block + capacity);
        if (!block)
            return NULL;
        block->previous = arena->last;
        block->capacity = capacity;
        arena->last = block;
        ASAN_POISON_MEMORY_REGION(block->data, capacity);
    }
    void *memory = block->data + block->used;
    ASAN_UNPOISON_MEMORY_REGION(memory, count * size);
    block->used += bytes + ARENA_GAP;
    arena->size += bytes;
    return memory;
}

char *arena_copy(struct arena *arena, const char *text, size_t size)
{
    char *copy = arena_allocate(arena, size + 1, 1);
    if (copy && size)
        memcpy(copy, text, size);
    return copy;
}

void arena_free(struct arena *arena)
{
    while (arena->last) {
        struct arena_block *block = arena->last;
        arena->last = block->previous;
        deallocate(block);
    }
    arena->size = 0;
}

bool region_map(struct region *region, size_t size, bool dense)
{
    size = larger(size, 1);
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | (dense ? 0 : MAP_NORESERVE);
    void *data = mmap(NULL, size, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (data == MAP_FAILED)
        return out_of_memory(size, 1);
    system_prefer_large_pages(data, size);
    *region = (struct region){data, size};
    return true;
}

void region_unmap(struct region *region)
{
    if (region->data)
        munmap(region->data, region->size);
    *region = (struct region){0};
}
