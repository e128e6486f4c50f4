/* For tools that answer a Python test. */
#pragma once

#include <stdio.h>
#include <stdlib.h>

#include "base/json.h"

/* Gives 0 for success. */
static inline int print_value(const json_t *value)
{
    char *text = json_dumps(value, JSON_COMPACT);
    int status = !text || puts(text) == EOF;
    free(text);
    return status;
}
