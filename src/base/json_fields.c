#include "base/json_fields.h"

#include <math.h>
#include <stdint.h>
#include <string.h>

bool field_real(const json_t *object, const char *key, float *value)
{
    const json_t *member = json_member(object, key);
    if (json_is_number(member))
        *value = (float)json_number_value(member);
    return !member || json_is_number(member) || failure("%s must be a number", key);
}

bool field_truth(const json_t *object, const char *key, bool *value)
{
    const json_t *member = json_member(object, key);
    if (member)
        *value = json_is_true(member);
    return !member || json_is_boolean(member) || failure("%s must be true or false", key);
}

bool field_count(const json_t *object, const char *key, int least, size_t most, size_t *value)
{
    const json_t *member = json_member(object, key);
    double number = json_number_value(member);
    if (!member)
        return true;
    if (!json_is_number(member) || number != floor(number) || number < least || number > (double)most)
        return failure("%s must be a whole number from %d to %zu", key, least, most);
    *value = number < 0 ? SIZE_MAX : (size_t)number;
    return true;
}

bool field_needed(const json_t *object, const char *key, enum json_kind type)
{
    const json_t *member = json_member(object, key);
    const char *kind = type == JSON_OBJECT ? "an object" : type == JSON_ARRAY ? "an array" : "a string";
    if (!member)
        return failure("%s is required, as %s", key, kind);
    return json_typeof(member) == type || failure("%s must be %s", key, kind);
}

bool field_is(const json_t *object, const char *key, enum json_kind type)
{
    return !json_member(object, key) || field_needed(object, key, type);
}

bool fields_unsupported(const json_t *object, const char *const *keys)
{
    for (; *keys; keys++) {
        const json_t *member = json_member(object, *keys);
        if (json_is_true(member) || json_number_value(member) != 0 || json_string_length(member) ||
            json_array_size(member) || json_is_object(member))
            return failure("%s is not supported", *keys);
    }
    return true;
}

void field_set(json_t *object, const char *key, json_t *value)
{
    if (value)
        json_object_set_new(object, key, value);
    else
        json_object_del(object, key);
}

bool list_add(json_t *list, json_t *item)
{
    return json_array_append_new(list, item) == 0 || failure("out of memory");
}

const char *type_of(const json_t *object, const char *usual)
{
    return json_text(object, "type") ? json_text(object, "type") : usual;
}
