#include "comm/string_pool.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

struct pooled_string {
    struct pooled_string *next;
    char text[];
};

const char *string_pool_keep(struct pooled_string **pooled_strings, const char *text)
{
    while (*pooled_strings && strcmp((*pooled_strings)->text, text) != 0)
        pooled_strings = &(*pooled_strings)->next;
    size_t size = strlen(text) + 1;
    if (!*pooled_strings && (*pooled_strings = allocate(1, sizeof **pooled_strings + size)))
        memcpy((*pooled_strings)->text, text, size);
    return *pooled_strings ? (*pooled_strings)->text : NULL;
}

void string_pool_free(struct pooled_string *pooled_strings)
{
    for (struct pooled_string *next; pooled_strings; pooled_strings = next) {
        next = pooled_strings->next;
        free(pooled_strings);
    }
}
