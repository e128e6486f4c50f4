#include "text/jinja/strings.h"

#include <stdarg.h>
#include <stdio.h>

#include "text/jinja/unicode.h"

void string_print(struct render_state *run, struct value *string, const char *format, ...)
{
    char text[512]; /* room for the widest float that is ever asked for */
    va_list arguments;
    va_start(arguments, format);
    int size = vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    if (size < 0 || (size_t)size >= sizeof text)
        run_fail(run, "a number is wider than the limit of %zu characters", sizeof text - 1);
    string_append(run, string, text);
}

const char *string_terminated(struct render_state *run, struct value string)
{
    return memcpy(run_allocate(run, string.size + 1, 1), string.text, string.size);
}

size_t string_offset(struct render_state *run, struct value string, size_t index)
{
    size_t at = 0;
    while (at < string.size && (unicode_continues(string.text[at]) || index-- > 0))
        at++;
    run_scan(run, at);
    return at;
}

size_t string_find(struct render_state *run, struct value string, size_t from, struct value part)
{
    if (part.size == 0) /* where memmem differs between systems */
        return from;
    const char *found = memmem(string.text + from, string.size - from, part.text, part.size);
    run_scan(run, (found ? (size_t)(found - string.text) : string.size) - from + part.size);
    return found ? (size_t)(found - string.text) : NOT_FOUND;
}

size_t string_find_last(struct render_state *run, struct value string, struct value part)
{
    for (; string.size >= part.size; string.size--)
        if (string_has_affix(run, string, part, RIGHT))
            return string.size - part.size;
    return NOT_FOUND;
}

bool string_has_affix(struct render_state *run, struct value string, struct value affix, enum side side)
{
    run_scan(run, affix.size);
    return affix.size <= string.size &&
           memcmp(string.text + (side == LEFT ? 0 : string.size - affix.size), affix.text, affix.size) == 0;
}

/* Takes the character at one side off a string that is not empty. */
static int32_t take(struct value *string, enum side side)
{
    size_t at = side == LEFT ? 0 : string->size;
    int32_t code = side == LEFT ? unicode_next(*string, &at) : unicode_previous(*string, &at);
    *string = side == LEFT ? string_part(*string, at, string->size) : string_part(*string, 0, at);
    return code;
}

/* What `whole` has at one side beyond `rest`, which is a part of it. */
static struct value taken(struct value whole, struct value rest, enum side side)
{
    return side == LEFT ? string_part(whole, 0, whole.size - rest.size)
                        : string_part(whole, rest.size, whole.size);
}

/* Drops characters from one side for as long as they are white space, or as long as they are not. */
static struct value skip(struct value string, enum side side, bool space)
{
    for (struct value rest = string; rest.size && unicode_is_space(take(&rest, side)) == space;)
        string = rest;
    return string;
}

struct value string_trim(struct value string, enum side sides)
{
    string = sides & LEFT ? skip(string, LEFT, true) : string;
    return sides & RIGHT ? skip(string, RIGHT, true) : string;
}

struct value string_strip(struct render_state *run, struct value string, struct value characters,
                          enum side sides)
{
    if (characters.kind == KIND_NONE) {
        struct value trimmed = string_trim(string, sides);
        run_spend(run, string.size - trimmed.size);
        return trimmed;
    }
    value_as_string(run, characters);
    for (enum side side = LEFT; side <= RIGHT; side++) {
        for (struct value rest = string; sides & side && rest.size; string = rest) {
            take(&rest, side);
            if (string_find(run, characters, 0, taken(string, rest, side)) == NOT_FOUND)
                break;
        }
    }
    return string;
}

struct value string_split(struct render_state *run, struct value string, struct value separator,
                          int64_t limit, enum side from)
{
    struct value parts = value_empty(KIND_LIST);
    if (separator.kind == KIND_NONE) {
        run_spend(run, string.size);
        while ((string = skip(string, from, true)).size) {
            struct value rest = (int64_t)parts.size == limit ? value_text("") : skip(string, from, false);
            value_push(run, &parts, taken(string, rest, from));
            string = rest;
        }
    } else {
        if (value_as_string(run, separator).size == 0)
            run_fail(run, "cannot split at an empty separator");
        while ((int64_t)parts.size != limit) {
            size_t at = from == LEFT ? string_find(run, string, 0, separator)
                                     : string_find_last(run, string, separator);
            if (at == NOT_FOUND)
                break;
            struct value before = string_part(string, 0, at);
            struct value after = string_part(string, at + separator.size, string.size);
            value_push(run, &parts, from == LEFT ? before : after);
            string = from == LEFT ? after : before;
        }
        value_push(run, &parts, string);
    }
    for (size_t i = 0; from == RIGHT && i < parts.size / 2; i++) {
        struct value part = parts.items[i];
        parts.items[i] = parts.items[parts.size - 1 - i];
        parts.items[parts.size - 1 - i] = part;
    }
    return parts;
}

struct value string_replace(struct render_state *run, struct value string, struct value old, struct value new,
                            int64_t limit)
{
    struct value result = value_text("");
    size_t copied = 0, at = 0;
    for (int64_t count = 0; count != limit && (at = string_find(run, string, at, old)) != NOT_FOUND;
         count++) {
        value_append(run, &result, string_part(string, copied, at));
        value_append(run, &result, new);
        copied = at += old.size;
        if (at == string.size)
            break;
        if (old.size == 0) /* it matches before every character, and at the end */
            unicode_next(string, &at);
    }
    if (copied == 0 && result.size == 0)
        return string;
    value_append(run, &result, string_part(string, copied, string.size));
    result.safe = string.safe;
    return result;
}

struct value string_lines(struct render_state *run, struct value string, bool keep_ends)
{
    struct value lines = value_empty(KIND_LIST);
    run_spend(run, string.size);
    for (size_t start = 0, at = 0; at < string.size;) {
        size_t end = at;
        int32_t code = unicode_next(string, &at);
        bool ends = (code >= '\n' && code <= '\r') || (code >= 0x1c && code <= 0x1e) || code == 0x85 ||
                    code == 0x2028 || code == 0x2029;
        if (code == '\r' && at < string.size && string.text[at] == '\n')
            at++;
        if (ends || at == string.size) {
            value_push(run, &lines, string_part(string, start, ends && !keep_ends ? end : at));
            start = at;
        }
    }
    return lines;
}

struct value string_escape(struct render_state *run, struct value string)
{
    static const char *const entities[][2] = {
        {"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"'", "&#39;"}, {"\"", "&#34;"}};
    for (size_t i = 0; !string.safe && i < COUNT_OF(entities); i++)
        string = string_replace(run, string, value_text(entities[i][0]), value_text(entities[i][1]), -1);
    string.safe = true;
    return string;
}
