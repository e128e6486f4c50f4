#include "models/config.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/json.h"

void config_require(const struct scope *s, bool condition, const char *format, ...)
{
    if (condition)
        return;
    char reason[ERROR_CAPACITY / 2];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(reason, sizeof reason, format, arguments);
    va_end(arguments);
    graph_refuse(s->graph, "%s: %s", s->checkpoint->config_path, reason);
}

static void refuse(const struct scope *s, const char *key, const json_t *value, const char *wanted)
{
    char *text = value ? json_dumps(value, JSON_ROUNDED) : NULL;
    config_require(s, false, "%s is %.80s, but must be %s", key, text ? text : "missing", wanted);
    free(text);
}

bool config_has(const struct scope *s, const char *key)
{
    return json_member(s->config, key);
}

static json_t *value_of(const struct scope *s, const char *key)
{
    return json_member(config_has(s, key) ? s->config : s->defaults, key);
}

static size_t checked_number(const struct scope *s, const char *key, const json_t *value, size_t fallback,
                             size_t least, size_t most)
{
    double number = json_number_value(value);
    if (!value && fallback >= least && fallback <= most)
        return fallback;
    if (json_is_number(value) && number >= (double)least && number <= (double)most &&
        number == (double)(size_t)number)
        return (size_t)number;
    char wanted[64];
    snprintf(wanted, sizeof wanted, "a whole number from %zu to %zu", least, most);
    refuse(s, key, value, wanted);
    return 1;
}

size_t config_size(const struct scope *s, const char *key, size_t fallback)
{
    return checked_number(s, key, value_of(s, key), fallback, 1, LARGEST_SIZE);
}

size_t config_count(const struct scope *s, const char *key, size_t fallback)
{
    return checked_number(s, key, value_of(s, key), fallback, 0, LARGEST_SIZE);
}

size_t config_optional(const struct scope *s, const char *key)
{
    return value_of(s, key) && !json_is_null(json_get(s->config, key)) ? config_size(s, key, REQUIRED) : 0;
}

static double real_number(const struct scope *s, const char *key, double fallback, bool positive)
{
    json_t *value = value_of(s, key);
    double number = value ? json_number_value(value) : fallback;
    if ((!value || json_is_number(value)) && number >= (positive ? 1e-30 : 0) && number <= 1e30)
        return number;
    refuse(s, key, value, positive ? "a number from 1e-30 to 1e30" : "a number from 0 to 1e30");
    return 1;
}

double config_positive(const struct scope *s, const char *key, double fallback)
{
    return real_number(s, key, fallback, true);
}

double config_real(const struct scope *s, const char *key, double fallback)
{
    return real_number(s, key, fallback, false);
}

double config_signed(const struct scope *s, const char *key, double fallback)
{
    json_t *value = value_of(s, key);
    if (value && !json_is_number(value))
        refuse(s, key, value, "a number");
    return value ? json_number_value(value) : fallback;
}

bool config_flag(const struct scope *s, const char *key, bool fallback)
{
    json_t *value = value_of(s, key);
    if (value && !json_is_boolean(value))
        refuse(s, key, value, "true or false");
    return value ? json_is_true(value) : fallback;
}

static size_t place_among(const struct scope *s, const char *key, const json_t *value, const char *words)
{
    const char *text = json_string_value(value), *word = words;
    for (size_t place = 0; text && *word; place++) {
        size_t length = strcspn(word, "|");
        if (length == strlen(text) && strncmp(word, text, length) == 0)
            return place;
        word += length + (word[length] == '|');
    }
    char wanted[256];
    snprintf(wanted, sizeof wanted, "one that is supported: %s", words);
    refuse(s, key, value, wanted);
    return 0;
}

size_t config_word(const struct scope *s, const char *key, const char *words)
{
    return config_has(s, key) ? place_among(s, key, json_member(s->config, key), words) : 0;
}

const json_t *config_entry(const struct scope *s, const char *key, size_t layer)
{
    json_t *entry = json_array_get(json_member(s->config, key), layer);
    config_require(s, entry || !config_has(s, key), "%s must be a list with an entry for layer %zu", key,
                   layer);
    return entry;
}

size_t config_layer_count(const struct scope *s, const char *key, size_t layer, size_t fallback)
{
    const json_t *entry = config_entry(s, key, layer);
    return json_is_boolean(entry) ? json_is_true(entry)
                                  : checked_number(s, key, entry, fallback, 0, LARGEST_SIZE);
}

size_t config_large(const struct scope *s, const char *key, size_t place)
{
    json_t *value = value_of(s, key);
    return checked_number(s, key, json_is_array(value) ? json_array_get(value, place) : value, SIZE_MAX, 0,
                          INT32_MAX);
}

size_t config_place(const struct scope *s, const char *key, size_t number)
{
    json_t *list = value_of(s, key);
    config_require(s, !list || json_is_array(list), "%s must be a list", key);
    for (size_t i = 0; i < json_array_size(list); i++)
        if (json_number_value(json_array_get(list, i)) == (double)number)
            return i + 1;
    return 0;
}

struct scope config_within(const struct scope *s, const json_t *object)
{
    struct scope inner = *s;
    inner.config = object;
    inner.defaults = NULL;
    return inner;
}

size_t config_layer_word(const struct scope *s, const char *key, size_t layer, const char *words,
                         size_t fallback)
{
    const json_t *entry = config_entry(s, key, layer);
    return entry ? place_among(s, key, entry, words) : fallback;
}
