/* JSON as Python writes it and people save it, over jansson. */
#pragma once

#include <jansson.h>
#include <stdbool.h>
#include <stddef.h>

#include "base/buffer.h"

enum { JSON_MOST_VALUES = 1 << 23 }; /* in one text. An empty array or object counts twice */

/* Errors start with `name` and give the line. Python's NaN and Infinity are read as null. Strings
 * may hold NUL. */
json_t *json_parse(const char *name, const char *text, size_t size);

/* The same for JSON proper, in which arrays and objects nest at most so deep. A BOM is skipped. */
json_t *json_parse_strictly(const char *name, const char *text, size_t size, size_t depth);

/* Parses a file of at most 256 MiB, or stdin for "-". */
json_t *json_read(const char *path);

/* The object in `folder`/`name`. If the file is absent and not `required`, an empty one. */
json_t *json_read_object(const char *folder, const char *name, bool required);

/* Writes `folder`/`name` atomically, indented. `value` may be NULL after a failure. */
bool json_write(const char *folder, const char *name, const json_t *value);

/* Appends it on one line. `value` may be NULL after a failure. */
bool json_append(struct buffer *text, const json_t *value);

/* A string in which what is not UTF-8 has become U+FFFD. */
json_t *json_of_bytes(const char *bytes, size_t size);
json_t *json_of_text(const char *text);

/* Members of `object`, which may be NULL. Absent, null and (for text) other types give NULL. */
json_t *json_member(const json_t *object, const char *key);
const char *json_text(const json_t *object, const char *key);
bool json_text_is(const json_t *object, const char *key, const char *text);
