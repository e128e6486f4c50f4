/* Checked values from a scope's config. An absent or null one gives the family's default, or else the
 * fallback. After a failure, sizes are 1. */
#pragma once

#include "models/scope.h"

enum { REQUIRED = 0, LARGEST_SIZE = 1 << 24 };

bool config_has(const struct scope *s, const char *key); /* which disregards the defaults */

size_t config_size(const struct scope *s, const char *key, size_t fallback);     /* from 1; or REQUIRED */
size_t config_count(const struct scope *s, const char *key, size_t fallback);    /* from 0 */
double config_positive(const struct scope *s, const char *key, double fallback); /* or REQUIRED */
double config_real(const struct scope *s, const char *key, double fallback);     /* from 0 */
double config_signed(const struct scope *s, const char *key, double fallback);
bool config_flag(const struct scope *s, const char *key, bool fallback);

/* A size that null turns off, which gives 0. */
size_t config_optional(const struct scope *s, const char *key);

/* The place of the key's text among `words`, which are joined by "|". Absence means the first. */
size_t config_word(const struct scope *s, const char *key, const char *words);

/* For lists with an entry for each layer. The first gives NULL if there is no list. */
const json_t *config_entry(const struct scope *s, const char *key, size_t layer);
size_t config_layer_count(const struct scope *s, const char *key, size_t layer, size_t fallback);
size_t config_layer_word(const struct scope *s, const char *key, size_t layer, const char *words,
                         size_t fallback);

/* A required number from 0 to 2^31 - 1, or the one at this place if the key has a list. */
size_t config_large(const struct scope *s, const char *key, size_t place);

/* Where a list has this number, counted from 1; or 0. */
size_t config_place(const struct scope *s, const char *key, size_t number);

/* A scope whose config is this object, which may be NULL, and which has no defaults. */
struct scope config_within(const struct scope *s, const json_t *object);

/* Refuses the config, with this reason, unless the condition holds. */
PRINTF_LIKE(3) void config_require(const struct scope *s, bool condition, const char *format, ...);
