#include "base/json.h"

#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "base/file.h"
#include "base/json_memory.h"
#include "base/memory.h"

enum { LARGEST_FILE = 256 << 20 };

/* Two bytes of text can be a value, which then takes up to a hundred times that. */
static bool check_values(const char *name, const char *text, size_t size)
{
    size_t values = 0;
    bool quoted = false;
    for (size_t i = 0; size > JSON_MOST_VALUES && i < size; i++) {
        if (quoted && text[i] == '\\')
            i++;
        else if (text[i] == '"')
            quoted = !quoted;
        else if (!quoted && (text[i] == ',' || text[i] == '[' || text[i] == '{') &&
                 ++values > JSON_MOST_VALUES)
            return failure("%s has more than the limit of %d JSON values", name, JSON_MOST_VALUES);
    }
    return true;
}

/* Copies `text` with null for each number that Python writes and JSON lacks. */
static bool replace_non_finite(const char *text, size_t size, struct buffer *copy)
{
    static const char *const words[] = {"NaN", "Infinity", "-Infinity"};
    bool quoted = false;
    size_t copied = 0;
    for (size_t i = 0; i < size; i++) {
        if (quoted && text[i] == '\\')
            i++;
        else if (text[i] == '"')
            quoted = !quoted;
        for (size_t w = 0; !quoted && w < COUNT_OF(words); w++) {
            size_t length = strlen(words[w]);
            if (length <= size - i && memcmp(text + i, words[w], length) == 0) {
                buffer_append(copy, text + copied, i - copied);
                buffer_append_text(copy, "null");
                copied = i + length;
                i = copied - 1;
                break;
            }
        }
    }
    return copied > 0 && buffer_append(copy, text + copied, size - copied);
}

static const size_t PARSING = JSON_DECODE_ANY | JSON_ALLOW_NUL;

static json_t *explained(json_t *value, const char *name, const json_error_t *error)
{
    if (!value && !error->text[0])
        error_set("out of memory for the JSON of %s", name);
    else if (!value && json_error_code(error) == json_error_premature_end_of_input)
        error_set("%s is cut off: its JSON ends early, at line %d", name, error->line);
    else if (!value)
        error_set("%s is not valid JSON: line %d, column %d: %s", name, error->line, error->column,
                  error->text);
    return value;
}

json_t *json_parse(const char *name, const char *text, size_t size)
{
    if (!check_values(name, text, size))
        return NULL;
    json_error_t error;
    json_t *value = json_load_watched(text, size, PARSING, &error);
    struct buffer copy = {0};
    if (!value && error.text[0] && replace_non_finite(text, size, &copy))
        value = json_load_watched(copy.data, copy.size, PARSING, &error);
    if (copy.failed)
        error.text[0] = '\0';
    buffer_free(&copy);
    return explained(value, name, &error);
}

static bool nests_within(const json_t *value, size_t depth)
{
    json_t *object = (json_t *)value; /* jansson's iterators only read, but lack const */
    bool within = depth > 0 || !(json_is_array(value) || json_is_object(value));
    for (size_t i = 0; within && i < json_array_size(value); i++)
        within = nests_within(json_array_get(value, i), depth - 1);
    for (void *entry = json_object_iter(object); within && entry;
         entry = json_object_iter_next(object, entry))
        within = nests_within(json_object_iter_value(entry), depth - 1);
    return within;
}

json_t *json_parse_strictly(const char *name, const char *text, size_t size, size_t depth)
{
    if (!check_values(name, text, size))
        return NULL;
    size_t mark = size >= 3 && memcmp(text, "\xef\xbb\xbf", 3) == 0 ? 3 : 0;
    json_error_t error;
    json_t *value = explained(json_load_watched(text + mark, size - mark, PARSING, &error), name, &error);
    if (value ? nests_within(value, depth)
              : !error.text[0] || json_error_code(&error) != json_error_stack_overflow)
        return value;
    error_set("%s nests deeper than the limit of %zu", name, depth);
    json_decref(value);
    return NULL;
}

json_t *json_read(const char *path)
{
    struct buffer text = {0};
    if (!file_read_text(path, LARGEST_FILE, &text))
        return NULL;
    json_t *value = json_parse(strcmp(path, "-") == 0 ? "standard input" : path, text.data, text.size);
    buffer_free(&text);
    return value;
}

json_t *json_read_object(const char *folder, const char *name, bool required)
{
    char *path = format_text("%s/%s", folder, name);
    if (!path)
        return NULL;
    json_t *value = required || file_exists(path) ? json_read(path) : json_object();
    if (value && !json_is_object(value)) {
        error_set("%s must hold a JSON object", path);
        json_decref(value);
        value = NULL;
    }
    free(path);
    return value;
}

bool json_write(const char *folder, const char *name, const json_t *value)
{
    char *path = format_text("%s/%s", folder, name), *text = json_dumps(value, JSON_INDENT(4));
    bool ok = path && (text || failure("cannot compose %s", path)) && file_write(path, text, strlen(text));
    free(text);
    free(path);
    return ok;
}

static int append_piece(const char *piece, size_t size, void *text)
{
    return buffer_append(text, piece, size) ? 0 : -1;
}

bool json_append(struct buffer *text, const json_t *value)
{
    text->failed |= json_dump_callback(value, append_piece, text, JSON_COMPACT | JSON_ENCODE_ANY) != 0;
    return !text->failed || failure("out of memory for some JSON");
}

json_t *json_of_bytes(const char *bytes, size_t size)
{
    json_t *string = json_stringn(size ? bytes : "", size);
    struct buffer mended = {0};
    for (size_t i = 0; !string && i < size;) {
        int32_t character;
        utf8proc_ssize_t length =
            utf8proc_iterate((const uint8_t *)bytes + i, (utf8proc_ssize_t)(size - i), &character);
        if (length > 0)
            buffer_append(&mended, bytes + i, length);
        else
            buffer_append_text(&mended, "\xef\xbf\xbd");
        i += length > 0 ? length : 1;
    }
    if (!string && !mended.failed)
        string = json_stringn(mended.data, mended.size);
    buffer_free(&mended);
    return string;
}

json_t *json_of_text(const char *text)
{
    return json_of_bytes(text, strlen(text));
}

json_t *json_member(const json_t *object, const char *key)
{
    json_t *value = json_object_get(object, key);
    return json_is_null(value) ? NULL : value;
}

const char *json_text(const json_t *object, const char *key)
{
    return json_string_value(json_object_get(object, key));
}

bool json_text_is(const json_t *object, const char *key, const char *text)
{
    const char *value = json_text(object, key);
    return value && strcmp(value, text) == 0;
}
