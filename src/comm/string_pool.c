#include "comm/string_pool.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

struct saying {
    struct saying *next;
    char text[];
};

const char *sayings_keep(struct saying **sayings, const char *text)
{
    while (*sayings && strcmp((*sayings)->text, text) != 0)
        sayings = &(*sayings)->next;
    size_t size = strlen(text) + 1;
    if (!*sayings && (*sayings = allocate(1, sizeof **sayings + size)))
        memcpy((*sayings)->text, text, size);
    return *sayings ? (*sayings)->text : NULL;
}

void sayings_free(struct saying *sayings)
{
    for (struct saying *next; sayings; sayings = next) {
        next = sayings->next;
        free(sayings);
    }
}
