/* Numbers distinct keys from 1, in the order that they come. Set `item_size` and zero the rest. */
#pragma once

#include <stddef.h>
#include <stdint.h>

struct interner {
    size_t item_size; /* an item is its key, and then whatever the caller keeps about that */
    void *items;      /* [count + 1], by number. They move as it grows */
    size_t count, capacity;
    uint32_t *slots;   /* open addressing */
    size_t slot_count; /* a power of two */
};

/* The key's number, or 0 after a failure. The rest of a new item is zeroed. */
uint32_t interner_add(struct interner *interner, const uint32_t key[static 4]);
void interner_free(struct interner *interner);
