#include "base/json_memory.h"

#include <stdbool.h>
#include <stdlib.h>

#include "base/memory.h"
#include "base/memory_tracker.h"

/* The first allocation that fails gets the spare, and the text ends there. So the lexer, whose buffer doubles
 * and holds one token, never sees a failure. */
struct loading {
    const char *next, *end;
    void *spare;
    size_t spare_size;
    bool starved;
};

static _Thread_local struct loading *current;
static void (*on_failure)(void);

/* Only a parse can be refused by a memory tracker. */
static void *take_memory(size_t size)
{
    void *memory = !current || memory_may_allocate(size) ? malloc(size) : NULL;
    if (memory)
        return memory_charge(memory);
    if (!current) {
        on_failure();
        return NULL;
    }
    current->starved = true;
    if (size <= current->spare_size) {
        memory = memory_charge(current->spare);
        current->spare = NULL;
    }
    return memory;
}

void json_watch_memory(void (*give_up)(void))
{
    on_failure = give_up;
    json_set_alloc_funcs(take_memory, deallocate);
}

static size_t give_byte(void *byte, size_t room, void *context)
{
    (void)room;
    struct loading *loading = context;
    if (loading->starved || loading->next == loading->end)
        return 0;
    *(char *)byte = *loading->next++;
    return 1;
}

json_t *json_load_watched(const char *text, size_t size, size_t flags, json_error_t *error)
{
    if (!on_failure || size == 0)
        return json_loadb(size ? text : "", size, flags, error);
    size_t spare_size = 2 * size + 64;
    struct loading loading = {text, text + size, malloc(spare_size), spare_size, false};
    loading.starved = !loading.spare;
    current = &loading;
    json_t *value = json_load_callback(give_byte, &loading, flags, error);
    current = NULL;
    free(loading.spare);
    if (!loading.starved)
        return value;
    json_decref(value);
    *error = (json_error_t){0};
    return NULL;
}
