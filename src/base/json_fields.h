/* Members of a request's objects. Absent and null ones leave `*value` as it is, and errors name the member.
 */
#pragma once

#include "base/error.h"
#include "base/json.h"

bool field_real(const json_t *object, const char *key, float *value);
bool field_truth(const json_t *object, const char *key, bool *value);

/* A whole number up to `most`. With a `least` of -1, that gives SIZE_MAX. */
bool field_count(const json_t *object, const char *key, int least, size_t most, size_t *value);

/* An object, an array or a string. The second insists on it. */
bool field_is(const json_t *object, const char *key, enum json_kind type);
bool field_needed(const json_t *object, const char *key, enum json_kind type);

/* Fails if one of the members in `keys`, which ends with NULL, is set to more than nothing. */
bool fields_unsupported(const json_t *object, const char *const *keys);

/* Takes `value`. NULL removes the member. */
void field_set(json_t *object, const char *key, json_t *value);

/* Takes `item`, which is NULL if it could not be made. */
bool list_add(json_t *list, json_t *item);

/* The `type` of an object, or else `usual`. */
const char *type_of(const json_t *object, const char *usual);
