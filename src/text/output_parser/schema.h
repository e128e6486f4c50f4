/* What a request's tools say about their arguments. */
#pragma once

#include "text/output_parser/tool_format.h"

/* The object with a tool's name and parameters, from an item of `tools`. */
const json_t *tool_function(const json_t *tool);

/* That object for the tool of this name, or NULL. */
const json_t *tool_find(const json_t *tools, struct span name);

enum schema_type {
    TYPE_NULL = 1 << 0,
    TYPE_BOOLEAN = 1 << 1,
    TYPE_INTEGER = 1 << 2,
    TYPE_FRACTION = 1 << 3,
    TYPE_STRING = 1 << 4,
    TYPE_ARRAY = 1 << 5,
    TYPE_OBJECT = 1 << 6,
    TYPE_NUMBER = TYPE_INTEGER | TYPE_FRACTION,
    TYPE_ANY = (1 << 7) - 1,
};

/* A step into a value: to the member `key`, or if that is NULL, to the item `index`. */
struct descent {
    const char *key;
    size_t index;
};

/* The types that the value at the end of `path` may have. In doubt it gives too many. If an enum there lists
 * the string `text`, which may have no data, that enum counts as one of strings. */
unsigned argument_types(const json_t *root, const struct descent *path, size_t depth, struct span text);

/* What the `$ref` of a schema points to within `root`, or NULL. */
const json_t *reference_target(const json_t *schema, const json_t *root);
