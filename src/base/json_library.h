/* Between our values and json-c's, in which null is NULL and each boolean is allocated. */
#pragma once

#include <json-c/json.h>

#include "base/json.h"

/* Takes the reference, if there is one. */
json_t *json_from_library(struct json_object *value);

/* Gives a new reference. */
struct json_object *json_for_library(const json_t *value);
