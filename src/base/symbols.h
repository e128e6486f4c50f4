/* Functions of a library that is loaded at run time. */
#pragma once

#include <dlfcn.h>
#include <string.h>

#include "base/error.h"

struct symbol {
    const char *name;
    void *place; /* of a pointer to the function */
};

static inline bool symbols_find(void *library, const char *path, const struct symbol *symbols, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        void *function = dlsym(library, symbols[i].name);
        if (!function)
            return failure("%s has no %s", path, symbols[i].name);
        memcpy(symbols[i].place, &function, sizeof function);
    }
    return true;
}
