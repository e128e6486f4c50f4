/* From JSON's text to values, and back. */
#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "base/file.h"
#include "base/json_library.h"
#include "base/memory.h"
#include "base/memory_tracker.h"
#include "base/text.h"

enum { LARGEST_FILE = 256 << 20 };

/* What json-c allocates for each, with malloc's headers. A long string is there thrice while it is read. */
enum { OBJECT_BYTES = 850, ARRAY_BYTES = 150, KEY_BYTES = 150, VALUE_BYTES = 100, TEXT_COPIES = 3 };

/* json-c clamps an integer beyond 64 bits, but keeps the text of a real. So it reads one with this ending. */
static const char BIG_INTEGER_MARK[] = "e+000000";

/* Some of the text, and what json-c gets in its place. */
struct edit {
    size_t start, end;
    char text[sizeof BIG_INTEGER_MARK];
};

/* What a text would cost, which is checked before it is parsed. */
struct json_extent {
    size_t values, bytes, depth;
    struct buffer edits;
};

static unsigned long unit_at(const char *escape)
{
    char digits[] = {escape[2], escape[3], escape[4], escape[5], 0};
    return memcmp(escape, "\\u", 2) == 0 && strspn(digits, "0123456789abcdefABCDEF") == 4
               ? strtoul(digits, NULL, 16)
               : 0;
}

/* json-c 0.16 takes a character such as U+1D800 or U+2D800 for half a pair, if it is escaped. */
static void unescape_pair(const char *text, size_t at, struct json_extent *extent)
{
    unsigned long high = unit_at(text + at), low = high >> 10 == 0xd800 >> 10 ? unit_at(text + at + 6) : 0;
    unsigned long code = 0x10000 + ((high & 0x3ff) << 10 | (low & 0x3ff));
    if (low >> 10 != 0xdc00 >> 10 || (code & 0xf800) != 0xd800)
        return;
    struct edit edit = {at, at + 12, ""};
    utf8proc_encode_char((int32_t)code, (uint8_t *)edit.text);
    buffer_append(&extent->edits, &edit, sizeof edit);
}

static size_t end_of_string(const char *text, size_t size, size_t at, bool *has_nul,
                            struct json_extent *extent)
{
    for (*has_nul = false, at++; at < size && text[at] != '"'; at++) {
        if (text[at] != '\\')
            continue;
        if (at + 12 <= size)
            unescape_pair(text, at, extent);
        *has_nul |= ++at + 5 <= size && memcmp(text + at, "u0000", 5) == 0;
    }
    return at;
}

static size_t end_of_number(const char *text, size_t size, size_t at, struct json_extent *extent)
{
    const char *most = text[at] == '-' ? "-9223372036854775808" : "9223372036854775807";
    size_t end = at + 1, length = strlen(most);
    bool whole = true;
    for (; end < size && text[end] && strchr("0123456789.eE+-", text[end]); end++)
        whole &= text[end] >= '0' && text[end] <= '9';
    if (whole && (end - at > length || (end - at == length && memcmp(text + at, most, length) > 0))) {
        struct edit edit = {end, end, ""};
        memcpy(edit.text, BIG_INTEGER_MARK, sizeof BIG_INTEGER_MARK);
        buffer_append(&extent->edits, &edit, sizeof edit);
    }
    return end - 1;
}

static bool measure(const char *name, const char *text, size_t size, struct json_extent *extent)
{
    bool has_nul = false;
    *extent = (struct json_extent){.bytes = VALUE_BYTES + TEXT_COPIES * size};
    for (size_t at = 0, depth = 0; at < size; at++) {
        char sign = text[at];
        if (sign == '"') {
            at = end_of_string(text, size, at, &has_nul, extent);
        } else if (sign == '-' || (sign >= '0' && sign <= '9')) {
            at = end_of_number(text, size, at, extent);
        } else if (sign == ':') {
            if (has_nul)
                return failure("%s has a key with U+0000 in it, which is not supported", name);
            extent->bytes += KEY_BYTES;
        } else if (sign == ',' || sign == '[' || sign == '{') {
            extent->values += sign == '{' ? 4 : 1;
            extent->bytes += VALUE_BYTES + (sign == '{' ? OBJECT_BYTES : sign == '[' ? ARRAY_BYTES : 0);
            depth += sign != ',';
            extent->depth = larger(extent->depth, depth);
        } else if (sign == ']' || sign == '}') {
            depth -= depth > 0;
        }
    }
    return !extent->edits.failed;
}

/* json-c has no hooks for its memory, and does not notice every failure. So the whole is tried first. */
static bool check_extent(const char *name, const struct json_extent *extent, size_t depth)
{
    if (extent->values > JSON_MOST_VALUES)
        return failure("%s has more than the limit of %d JSON values", name, JSON_MOST_VALUES);
    if (extent->depth > depth)
        return failure("%s nests deeper than the limit of %zu", name, depth);
    return memory_claim(extent->bytes) || failure("out of memory for the JSON of %s", name);
}

static bool refuse(const char *name, const char *text, size_t offset, const char *cause)
{
    size_t line = 1, column = 1;
    for (size_t at = 0; at < offset; at++) {
        line += text[at] == '\n';
        column = text[at] == '\n' ? 1 : column + ((text[at] & 0xc0) != 0x80);
    }
    return cause ? failure("%s is not valid JSON: line %zu, column %zu: %s", name, line, column, cause)
                 : failure("%s is cut off: its JSON ends early, at line %zu", name, line);
}

/* Returns whether the value is a real that is not finite. */
static bool settle_numbers(struct json_object *value)
{
    if (json_object_is_type(value, json_type_double)) {
        char *text = json_object_get_userdata(value), *mark = text ? strstr(text, BIG_INTEGER_MARK) : NULL;
        if (mark && !mark[strlen(BIG_INTEGER_MARK)] && mark - text >= 19)
            *mark = '\0';
        return !isfinite(json_object_get_double(value));
    }
    if (json_object_is_type(value, json_type_array))
        for (size_t i = 0; i < json_object_array_length(value); i++)
            if (settle_numbers(json_object_array_get_idx(value, i)))
                json_object_array_put_idx(value, i, NULL);
    if (json_object_is_type(value, json_type_object))
        for (json_entry *entry = json_first(value); entry; entry = json_next(entry))
            if (settle_numbers(lh_entry_v(entry)))
                json_object_object_add(value, json_key(entry), NULL);
    return false;
}

/* Feeds the tokener the text, with its edits, and then a blank to end a last number. */
static json_t *read_value(const char *name, const char *text, size_t size, const struct json_extent *extent,
                          struct json_tokener *tokener)
{
    const struct edit *edits = (const void *)extent->edits.data;
    size_t count = extent->edits.size / sizeof *edits, done = 0;
    struct json_object *value = NULL;
    enum json_tokener_error error = json_tokener_continue;
    for (size_t i = 0; error == json_tokener_continue && i <= count; i++) {
        struct edit edit = i < count ? edits[i] : (struct edit){size, size, " "};
        value = json_tokener_parse_ex(tokener, text + done, (int)(edit.start - done));
        done += json_tokener_get_parse_end(tokener);
        if (json_tokener_get_error(tokener) == json_tokener_continue) {
            value = json_tokener_parse_ex(tokener, edit.text, (int)strlen(edit.text));
            done = edit.end;
        }
        error = json_tokener_get_error(tokener);
    }
    if (error == json_tokener_success && done == size && !settle_numbers(value))
        return json_from_library(value);
    json_object_put(value);
    if (error == json_tokener_success && done == size)
        return json_null();
    refuse(name, text, done,
           error == json_tokener_continue  ? NULL
           : error == json_tokener_success ? "unexpected character"
                                           : json_tokener_error_desc(error));
    return NULL;
}

json_t *json_parse_within(const char *name, const char *text, size_t size, size_t depth)
{
    struct json_extent extent = {0};
    size_t valid = text_valid_size(text, size);
    bool ok = (size < INT_MAX || failure("%s is too large for JSON", name)) &&
              (valid == size || refuse(name, text, valid, "a byte is not UTF-8")) &&
              measure(name, text, size, &extent) && check_extent(name, &extent, depth);
    struct json_tokener *tokener = ok ? json_tokener_new_ex((int)extent.depth + 1) : NULL;
    json_t *value = NULL;
    if (tokener) {
        json_tokener_set_flags(tokener, JSON_TOKENER_STRICT);
        value = read_value(name, size ? text : "", size, &extent, tokener);
        json_tokener_free(tokener);
        memory_unclaim(value ? (TEXT_COPIES - 1) * size : extent.bytes);
    } else if (ok) {
        error_set("out of memory for the JSON of %s", name);
    }
    buffer_free(&extent.edits);
    return value;
}

json_t *json_parse(const char *name, const char *text, size_t size)
{
    return json_parse_within(name, text, size, JSON_DEEPEST);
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
    json_t *value = required || file_exists(path) ? json_read(path) : json_new_object();
    if (value && !json_is_object(value)) {
        error_set("%s must hold a JSON object", path);
        json_decref(value);
        value = NULL;
    }
    free(path);
    return value;
}

static bool append_as(struct buffer *text, const json_t *value, enum json_layout layout)
{
    int flags = JSON_C_TO_STRING_NOSLASHESCAPE |
                (layout == JSON_INDENTED ? JSON_C_TO_STRING_PRETTY | JSON_C_TO_STRING_SPACED : 0);
    struct json_object *own = json_for_library(value);
    size_t size = 0;
    if (layout == JSON_ROUNDED)
        json_c_set_serialization_double_format("%.9g", JSON_C_OPTION_THREAD);
    const char *written =
        own || json_is_null(value) ? json_object_to_json_string_length(own, flags, &size) : NULL;
    if (layout == JSON_ROUNDED)
        json_c_set_serialization_double_format(NULL, JSON_C_OPTION_THREAD);
    text->failed |= !written;
    buffer_append(text, written, size);
    json_object_put(own);
    return !text->failed || failure("out of memory for some JSON");
}

char *json_dumps(const json_t *value, enum json_layout layout)
{
    struct buffer text = {0};
    if (!append_as(&text, value, layout))
        buffer_free(&text);
    return text.data;
}

bool json_append(struct buffer *text, const json_t *value)
{
    return append_as(text, value, JSON_COMPACT);
}

bool json_write(const char *folder, const char *name, const json_t *value)
{
    char *path = format_text("%s/%s", folder, name), *text = json_dumps(value, JSON_INDENTED);
    bool ok = path && (text || failure("out of memory for the JSON of %s", path)) &&
              file_write(path, text, strlen(text));
    free(text);
    free(path);
    return ok;
}
