/* What this machine's two caches hold. */
#pragma once

#include <stdbool.h>

#include "base/json.h"

/* For each model by its name, the "slice_bytes" in our store and the "whole_bytes" in the Hugging Face cache.
 */
json_t *cache_list_list(void);

/* Where the plans that a model has run with are kept. Release it with free. */
char *cache_list_plans_folder(const char *name);

/* Deletes what yoke fetched of a model from both, by the name that the list has. The folder of that name is
 * never touched. */
bool cache_list_remove(const char *name);
