#include "base/json_library.h"

#include <limits.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/text.h"

/* Only their addresses matter. */
static char constants[JSON_ABSENT];

static void (*on_exhaustion)(void);

static json_t *constant(enum json_kind kind)
{
    return (json_t *)&constants[kind];
}

enum json_kind json_typeof(const json_t *value)
{
    if (!value)
        return JSON_ABSENT;
    size_t offset = (uintptr_t)value - (uintptr_t)constants;
    if (offset < sizeof constants)
        return (enum json_kind)offset;
    enum json_type type = json_object_get_type(value);
    return type == json_type_object   ? JSON_OBJECT
           : type == json_type_array  ? JSON_ARRAY
           : type == json_type_string ? JSON_STRING
           : type == json_type_int    ? JSON_INTEGER
                                      : JSON_REAL;
}

static bool is_allocated(const json_t *value)
{
    return json_typeof(value) <= JSON_REAL;
}

void json_on_exhaustion(void (*give_up)(void))
{
    on_exhaustion = give_up;
}

static int check_status(int status)
{
    if (status != 0 && on_exhaustion)
        on_exhaustion();
    return status;
}

static json_t *checked(json_t *value)
{
    check_status(!value);
    return value;
}

/* Borrows. */
static json_t *ours(struct json_object *value)
{
    if (json_object_is_type(value, json_type_boolean))
        return json_boolean(json_object_get_boolean(value));
    return value ? value : json_null();
}

/* json-c is not built with the thread sanitizer, so this shows it each change to a reference count. */
static struct json_object *counted(const json_t *value)
{
#ifdef __SANITIZE_THREAD__
    volatile char *first = (char *)value;
    *first = *first;
#endif
    return (json_t *)value;
}

json_t *json_from_library(struct json_object *value)
{
    json_t *result = ours(value);
    if (result != value)
        json_object_put(value);
    return result;
}

struct json_object *json_for_library(const json_t *value)
{
    return json_is_boolean(value) ? checked(json_object_new_boolean(json_is_true(value)))
           : is_allocated(value)  ? json_object_get(counted(value))
                                  : NULL;
}

bool json_is_number(const json_t *value)
{
    return json_is_integer(value) || json_is_real(value);
}

bool json_is_boolean(const json_t *value)
{
    return value == json_true() || value == json_false();
}

json_t *json_incref(json_t *value)
{
    return is_allocated(value) ? json_object_get(counted(value)) : value;
}

void json_decref(json_t *value)
{
    if (is_allocated(value))
        json_object_put(counted(value));
}

json_t *json_copy(const json_t *value)
{
    if (!json_is_object(value) && !json_is_array(value))
        return json_deep_copy(value);
    json_t *copy = json_is_object(value) ? json_new_object() : json_new_array();
    bool ok = json_is_array(value) || json_object_update(copy, value) == 0;
    for (size_t i = 0; ok && i < json_array_size(value); i++)
        ok = json_array_append(copy, json_array_get(value, i)) == 0;
    if (!ok)
        json_decref(copy);
    return ok ? copy : NULL;
}

json_t *json_deep_copy(const json_t *value)
{
    json_t *copy = NULL;
    if (!is_allocated(value))
        return (json_t *)value;
    return check_status(json_object_deep_copy((json_t *)value, &copy, NULL)) == 0 ? copy : NULL;
}

void json_clear(json_t *container)
{
    if (json_array_size(container))
        json_object_array_del_idx(container, 0, json_array_size(container));
    while (json_first(container))
        json_object_object_del(container, json_key(json_first(container)));
}

bool json_equal(const json_t *a, const json_t *b)
{
    return is_allocated(a) && is_allocated(b) ? json_object_equal((json_t *)a, (json_t *)b) : a && a == b;
}

json_t *json_null(void)
{
    return constant(JSON_NULL);
}

json_t *json_boolean(bool value)
{
    return constant(value ? JSON_TRUE : JSON_FALSE);
}

json_t *json_integer(json_int_t value)
{
    return checked(json_object_new_int64(value));
}

json_t *json_real(double value)
{
    return isfinite(value) ? checked(json_object_new_double(value)) : NULL;
}

json_t *json_of_bytes(const char *bytes, size_t size)
{
    struct buffer mended = {0};
    if (text_valid_size(bytes, size) < size) {
        if (check_status(!text_append_mended(&mended, bytes, size)))
            return NULL;
        bytes = mended.data;
        size = mended.size;
    }
    json_t *string =
        size < INT_MAX ? checked(json_object_new_string_len(size ? bytes : "", (int)size)) : NULL;
    buffer_free(&mended);
    return string;
}

json_t *json_of_text(const char *text)
{
    return text ? json_of_bytes(text, strlen(text)) : NULL;
}

json_t *json_sprintf(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    char *text;
    int size = vasprintf(&text, format, arguments);
    va_end(arguments);
    if (check_status(size < 0))
        return NULL;
    json_t *string = json_of_bytes(text, size);
    free(text);
    return string;
}

json_int_t json_integer_value(const json_t *value)
{
    return json_is_integer(value) ? json_object_get_int64(value) : 0;
}

double json_number_value(const json_t *value)
{
    return json_is_number(value) ? json_object_get_double(value) : 0;
}

const char *json_string_value(const json_t *value)
{
    return json_is_string(value) ? json_object_get_string((json_t *)value) : NULL;
}

size_t json_string_length(const json_t *value)
{
    return json_is_string(value) ? json_object_get_string_len(value) : 0;
}

/* json-c keeps the text of a real that it has parsed. */
const char *json_big_integer(const json_t *value)
{
    const char *text = json_is_real(value) ? json_object_get_userdata((json_t *)value) : NULL;
    return text && !strpbrk(text, ".eE") ? text : NULL;
}

json_t *json_new_array(void)
{
    return checked(json_object_new_array_ext(4));
}

size_t json_array_size(const json_t *array)
{
    return json_is_array(array) ? json_object_array_length(array) : 0;
}

json_t *json_array_get(const json_t *array, size_t index)
{
    return index < json_array_size(array) ? ours(json_object_array_get_idx(array, index)) : NULL;
}

/* Puts a value under a key, or without one at an index. */
static int put_new(json_t *container, bool possible, const char *key, size_t index, json_t *value)
{
    struct json_object *item = json_for_library(value);
    bool ok = possible && (item || json_is_null(value));
    json_decref(value);
    if (ok && check_status(key ? json_object_object_add(container, key, item)
                               : json_object_array_put_idx(container, index, item)) == 0)
        return 0;
    json_object_put(item);
    return -1;
}

int json_array_append(json_t *array, json_t *value)
{
    return json_array_append_new(array, json_incref(value));
}

int json_array_append_new(json_t *array, json_t *value)
{
    return put_new(array, json_is_array(array), NULL, json_array_size(array), value);
}

int json_array_set_new(json_t *array, size_t index, json_t *value)
{
    return put_new(array, index < json_array_size(array), NULL, index, value);
}

void json_array_sort(json_t *array, int (*compare)(const void *, const void *))
{
    if (json_array_size(array))
        json_object_array_sort(array, compare);
}

int json_array_insert_new(json_t *array, size_t index, json_t *value)
{
    size_t size = json_array_size(array);
    if (put_new(array, json_is_array(array) && index <= size, NULL, size, value) != 0)
        return -1;
    void **items = json_object_get_array(array)->array, *item = items[size];
    memmove(items + index + 1, items + index, (size - index) * sizeof *items);
    items[index] = item;
    return 0;
}

int json_array_remove(json_t *array, size_t index)
{
    return index < json_array_size(array) ? json_object_array_del_idx(array, index, 1) : -1;
}

json_t *json_new_object(void)
{
    return checked(json_object_new_object());
}

size_t json_object_size(const json_t *object)
{
    return json_is_object(object) ? json_object_object_length(object) : 0;
}

json_t *json_get(const json_t *object, const char *key)
{
    struct json_object *value;
    return key && json_is_object(object) && json_object_object_get_ex(object, key, &value) ? ours(value)
                                                                                           : NULL;
}

int json_object_set(json_t *object, const char *key, json_t *value)
{
    return json_object_set_new(object, key, json_incref(value));
}

int json_object_set_new(json_t *object, const char *key, json_t *value)
{
    bool possible = json_is_object(object) && key && !key[text_valid_size(key, strlen(key))];
    return put_new(object, possible, key, 0, value);
}

int json_object_del(json_t *object, const char *key)
{
    if (!json_get(object, key))
        return -1;
    json_object_object_del(object, key);
    return 0;
}

int json_object_update(json_t *object, const json_t *members)
{
    for (json_entry *entry = json_first(members); entry; entry = json_next(entry))
        if (json_object_set(object, json_key(entry), json_value(entry)) != 0)
            return -1;
    return json_is_object(object) && json_is_object(members) ? 0 : -1;
}

int json_object_update_new(json_t *object, json_t *members)
{
    int status = json_object_update(object, members);
    json_decref(members);
    return status;
}

json_entry *json_first(const json_t *object)
{
    return json_is_object(object) ? lh_table_head(json_object_get_object(object)) : NULL;
}

json_entry *json_next(const json_entry *entry)
{
    return lh_entry_next(entry);
}

const char *json_key(const json_entry *entry)
{
    return entry ? lh_entry_k(entry) : NULL;
}

json_t *json_value(const json_entry *entry)
{
    return entry ? ours(lh_entry_v(entry)) : NULL;
}

json_t *json_member(const json_t *object, const char *key)
{
    json_t *value = json_get(object, key);
    return json_is_null(value) ? NULL : value;
}

double json_number(const json_t *object, const char *key)
{
    return json_number_value(json_member(object, key));
}

const char *json_text(const json_t *object, const char *key)
{
    return json_string_value(json_get(object, key));
}

bool json_text_is(const json_t *object, const char *key, const char *text)
{
    const char *value = json_text(object, key);
    return value && strcmp(value, text) == 0;
}
