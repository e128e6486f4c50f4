#include "text/grammar/interner.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/random.h"

enum { KEY_SIZE = 4 * sizeof(uint32_t) };

static void *item(const struct interner *interner, size_t number)
{
    return (char *)interner->items + number * interner->item_size;
}

/* The one that has the key, or else the empty one where it belongs. */
static uint32_t *slot_of(const struct interner *interner, const uint32_t *key)
{
    uint64_t hash = random_bits((uint64_t)key[0] << 32 | key[1], (uint64_t)key[2] << 32 | key[3]);
    for (;; hash++) {
        uint32_t *slot = &interner->slots[hash & (interner->slot_count - 1)];
        if (!*slot || memcmp(item(interner, *slot), key, KEY_SIZE) == 0)
            return slot;
    }
}

static bool grow(struct interner *interner)
{
    size_t slot_count = larger(2 * interner->slot_count, 64);
    if (!reserve(&interner->items, &interner->capacity, slot_count / 2 + 1, interner->item_size))
        return false;
    uint32_t *slots = allocate(slot_count, sizeof *slots);
    if (!slots)
        return false;
    deallocate(interner->slots);
    interner->slots = slots;
    interner->slot_count = slot_count;
    for (uint32_t number = 1; number <= interner->count; number++)
        *slot_of(interner, item(interner, number)) = number;
    return true;
}

uint32_t interner_add(struct interner *interner, const uint32_t key[static 4])
{
    if (2 * interner->count >= interner->slot_count && !grow(interner))
        return 0;
    uint32_t *slot = slot_of(interner, key);
    if (!*slot) {
        *slot = ++interner->count;
        memcpy(memset(item(interner, *slot), 0, interner->item_size), key, KEY_SIZE);
    }
    return *slot;
}

void interner_free(struct interner *interner)
{
    deallocate(interner->items);
    deallocate(interner->slots);
    *interner = (struct interner){.item_size = interner->item_size};
}
