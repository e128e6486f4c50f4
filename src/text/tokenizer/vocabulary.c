#include "text/tokenizer/vocabulary.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/random.h"

struct span vocabulary_token(const struct vocabulary *vocabulary, int64_t id)
{
    if (id < 0 || (uint64_t)id >= vocabulary->size)
        return (struct span){"", 0};
    struct spelling spelling = vocabulary->by_id[id];
    return (struct span){vocabulary->spellings.data + spelling.start, spelling.size};
}

/* The slot that holds `token`, or the empty one where it belongs. */
static uint32_t *slot_of(const struct vocabulary *vocabulary, struct span token)
{
    for (size_t i = hash_bytes(0, token.data, token.size);; i++) {
        uint32_t *slot = &vocabulary->slots[i & (vocabulary->slot_count - 1)];
        if (!*slot || span_equals(vocabulary_token(vocabulary, *slot - 1), token))
            return slot;
    }
}

int32_t vocabulary_find(const struct vocabulary *vocabulary, struct span token)
{
    return vocabulary->count && token.size <= LONGEST_TOKEN ? (int32_t)*slot_of(vocabulary, token) - 1 : -1;
}

static bool grow_slots(struct vocabulary *vocabulary)
{
    size_t count = larger(2 * vocabulary->slot_count, 1024);
    uint32_t *slots = allocate(count, sizeof *slots);
    if (!slots)
        return false;
    deallocate(vocabulary->slots);
    vocabulary->slots = slots;
    vocabulary->slot_count = count;
    for (uint32_t id = 0; id < vocabulary->size; id++)
        if (vocabulary->by_id[id].size)
            *slot_of(vocabulary, vocabulary_token(vocabulary, id)) = id + 1;
    return true;
}

bool vocabulary_add(struct vocabulary *vocabulary, struct span token, int64_t id)
{
    if (id < 0 || id >= MOST_TOKENS)
        return failure("token id %lld is not between 0 and %d", (long long)id, MOST_TOKENS - 1);
    if (token.size == 0 || token.size > LONGEST_TOKEN)
        return failure("token %d has %zu bytes, not 1 to %d", (int)id, token.size, LONGEST_TOKEN);
    if (vocabulary_token(vocabulary, id).size)
        return failure("two tokens have the id %d", (int)id);
    if (2 * vocabulary->count >= vocabulary->slot_count && !grow_slots(vocabulary))
        return false;
    uint32_t *slot = slot_of(vocabulary, token);
    if (*slot)
        return failure("the token \"%.*s\" is listed twice", (int)token.size, token.data);
    struct spelling spelling = {vocabulary->spellings.size, token.size};
    if (!reserve(&vocabulary->by_id, &vocabulary->capacity, id + 1, sizeof spelling) ||
        !buffer_append(&vocabulary->spellings, token.data, token.size))
        return false;
    while (vocabulary->size <= (size_t)id)
        vocabulary->by_id[vocabulary->size++] = (struct spelling){0};
    vocabulary->by_id[id] = spelling;
    vocabulary->count++;
    *slot = id + 1;
    return true;
}

void vocabulary_free(struct vocabulary *vocabulary)
{
    buffer_free(&vocabulary->spellings);
    deallocate(vocabulary->by_id);
    deallocate(vocabulary->slots);
}
