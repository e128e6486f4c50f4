/* Allocation that checks sizes for overflow and names its failures. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <string.h>

#include "base/error.h"

#define COUNT_OF(array) (sizeof(array) / sizeof *(array))

static inline size_t smaller(size_t a, size_t b)
{
    return a < b ? a : b;
}

static inline size_t larger(size_t a, size_t b)
{
    return a > b ? a : b;
}

static inline size_t divide_up(size_t value, size_t unit)
{
    return (value + unit - 1) / unit;
}

static inline size_t round_up(size_t value, size_t unit)
{
    return divide_up(value, unit) * unit;
}

/* Zeroed, and never NULL for a count of 0. Release it with free. */
void *allocate(size_t count, size_t size);

/* As free, and refunds the thread's memory tracker. Code that works for a request frees with this. */
void deallocate(void *memory);

/* A new string. Release it with free. */
PRINTF_LIKE(1) char *format_text(const char *format, ...);

static inline bool text_starts_with(const char *text, const char *prefix)
{
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

/* Makes room for `needed` items in a growing array. `items` is the address of its pointer. */
bool reserve(void *items, size_t *capacity, size_t needed, size_t item_size);

/* Many allocations with one lifetime. A zeroed arena is empty. */
struct arena {
    struct arena_block *last;
    size_t size; /* bytes handed out */
};

void *arena_allocate(struct arena *arena, size_t count, size_t size); /* zeroed, aligned for any type */
char *arena_copy(struct arena *arena, const char *text, size_t size); /* adds a final NUL */
void arena_free(struct arena *arena);

/* Zeroed pages that take memory only once touched. Ask for `dense` if all of them will be. */
struct region {
    void *data;
    size_t size;
};

bool region_map(struct region *region, size_t size, bool dense);
void region_unmap(struct region *region);
