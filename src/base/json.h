/* JSON values, which are json-c's. Only src/base/json*.c call that library, and they differ from it in this:
 *
 * - NULL is an absent value or a failure, and never JSON's null. Every call takes it, and readers then give
 * 0.
 * - Calls that end in `_new` take the reference to their value, also if they fail. Those that give an int
 * give 0 for success.
 * - Strings are UTF-8 and may hold NUL, but keys may not. Numbers are finite.
 *
 * Reference counts are not atomic. Threads may read one value together, but a thread that puts it into
 * another, or writes it as text, needs its own json_deep_copy. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "base/buffer.h"

typedef struct json_object json_t;
typedef long long json_int_t;

enum json_kind {
    JSON_OBJECT,
    JSON_ARRAY,
    JSON_STRING,
    JSON_INTEGER,
    JSON_REAL,
    JSON_TRUE,
    JSON_FALSE,
    JSON_NULL,
    JSON_ABSENT
};

enum json_kind json_typeof(const json_t *value);

#define json_is_object(value) (json_typeof(value) == JSON_OBJECT)
#define json_is_array(value) (json_typeof(value) == JSON_ARRAY)
#define json_is_string(value) (json_typeof(value) == JSON_STRING)
#define json_is_integer(value) (json_typeof(value) == JSON_INTEGER)
#define json_is_real(value) (json_typeof(value) == JSON_REAL)
#define json_is_true(value) (json_typeof(value) == JSON_TRUE)
#define json_is_false(value) (json_typeof(value) == JSON_FALSE)
#define json_is_null(value) (json_typeof(value) == JSON_NULL)
bool json_is_number(const json_t *value);
bool json_is_boolean(const json_t *value);

json_t *json_incref(json_t *value);
void json_decref(json_t *value);
json_t *json_copy(const json_t *value); /* which shares the items */
json_t *json_deep_copy(const json_t *value);
void json_clear(json_t *container);
bool json_equal(const json_t *a, const json_t *b);

/* Those who build a value do not check each member. So a program may have `give_up` called when there is no
 * memory for one. It must not return. */
void json_on_exhaustion(void (*give_up)(void));

/* Scalars. The first two need no json_decref. */
json_t *json_null(void);
json_t *json_boolean(bool value);
#define json_true() json_boolean(true)
#define json_false() json_boolean(false)
json_t *json_integer(json_int_t value);
json_t *json_real(double value); /* NULL unless it is finite */

/* What is not UTF-8 becomes U+FFFD. */
json_t *json_of_bytes(const char *bytes, size_t size);
json_t *json_of_text(const char *text);
PRINTF_LIKE(1) json_t *json_sprintf(const char *format, ...);

json_int_t json_integer_value(const json_t *value);
double json_number_value(const json_t *value);
const char *json_string_value(const json_t *value);
size_t json_string_length(const json_t *value);

/* An integer beyond 64 bits is read as a real that keeps its digits. This gives those, or else NULL. */
const char *json_big_integer(const json_t *value);

json_t *json_new_array(void);
size_t json_array_size(const json_t *array);
json_t *json_array_get(const json_t *array, size_t index);
int json_array_append(json_t *array, json_t *value);
int json_array_append_new(json_t *array, json_t *value);
int json_array_set_new(json_t *array, size_t index, json_t *value);
int json_array_insert_new(json_t *array, size_t index, json_t *value);
void json_array_sort(json_t *array, int (*compare)(const void *, const void *)); /* as qsort of json_t * */
int json_array_remove(json_t *array, size_t index);

json_t *json_new_object(void);
size_t json_object_size(const json_t *object);
json_t *json_get(const json_t *object, const char *key);
int json_object_set(json_t *object, const char *key, json_t *value);
int json_object_set_new(json_t *object, const char *key, json_t *value);
int json_object_del(json_t *object, const char *key);
int json_object_update(json_t *object, const json_t *members);
int json_object_update_new(json_t *object, json_t *members);

/* As json_get, but null and (for text) other types give NULL too. */
json_t *json_member(const json_t *object, const char *key);
double json_number(const json_t *object, const char *key); /* 0 unless the member is a number */
const char *json_text(const json_t *object, const char *key);
bool json_text_is(const json_t *object, const char *key, const char *text);

/* An object's members, in the order that they were added. Their values may be replaced meanwhile. */
typedef struct lh_entry json_entry;
json_entry *json_first(const json_t *object);
json_entry *json_next(const json_entry *entry);
const char *json_key(const json_entry *entry);
json_t *json_value(const json_entry *entry);

#define json_object_foreach(object, key, value)                                                              \
    for (json_entry *key##_entry = json_first(object);                                                       \
         key##_entry && ((key) = json_key(key##_entry), (value) = json_value(key##_entry));                  \
         key##_entry = json_next(key##_entry))

/* Builds a value from a format, in which brackets and braces nest, and blanks, commas and colons mean
 * nothing:
 *
 *     s        a string, or a key. `s%` takes a size_t too, and each `+` after it one more string to append
 *     i, I, f  an int, a json_int_t, a double
 *     b, n     an int as a boolean; null
 *     o, O     a value, whose reference the first takes
 *
 * A NULL fails it, unless `?` makes that null or `*` leaves it out. */
json_t *json_pack(const char *format, ...);

enum { JSON_MOST_VALUES = 1 << 23, JSON_DEEPEST = 2048 }; /* in one text. An object counts as four values */

/* Reads what Python and JavaScript write. NaN and Infinity become null, and half a surrogate pair U+FFFD.
 * Errors start with `name` and give the line. The thread's memory tracker is charged an estimate. */
json_t *json_parse(const char *name, const char *text, size_t size);
json_t *json_parse_within(const char *name, const char *text, size_t size, size_t depth);

/* Parses a file of at most 256 MiB, or stdin for "-". */
json_t *json_read(const char *path);

/* The object in `folder`/`name`. If the file is absent and not `required`, an empty one. */
json_t *json_read_object(const char *folder, const char *name, bool required);

enum json_layout {
    JSON_COMPACT,
    JSON_INDENTED,
    JSON_ROUNDED, /* compact, with 9 digits for a real that was not parsed */
};

/* These write a value, which may be NULL after a failure: as a string to free, compactly, and atomically to
 * `folder`/`name`. */
char *json_dumps(const json_t *value, enum json_layout layout);
bool json_append(struct buffer *text, const json_t *value);
bool json_write(const char *folder, const char *name, const json_t *value);
