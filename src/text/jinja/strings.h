/* Python's operations on strings. Positions are in bytes. Parts of a safe string are safe. */
#pragma once

#include "text/jinja/value.h"

#define NOT_FOUND SIZE_MAX

enum side { LEFT = 1, RIGHT = 2, BOTH = LEFT | RIGHT };

static inline struct value string_part(struct value string, size_t start, size_t end)
{
    string.text += start;
    string.size = end - start;
    return string;
}

static inline void string_append(struct render_state *run, struct value *string, const char *text)
{
    value_append(run, string, value_text(text));
}

PRINTF_LIKE(3) void string_print(struct render_state *run, struct value *string, const char *format, ...);
const char *string_terminated(struct render_state *run, struct value string);

/* Where character number `index` starts, or the size if there is none. */
size_t string_offset(struct render_state *run, struct value string, size_t index);

size_t string_find(struct render_state *run, struct value string, size_t from, struct value part);
size_t string_find_last(struct render_state *run, struct value string, struct value part);
bool string_has_affix(struct render_state *run, struct value string, struct value affix, enum side side);

struct value string_trim(struct value string, enum side sides); /* of white space */

/* `characters` and `separator` may be none, for white space. A negative `limit` is no limit. */
struct value string_strip(struct render_state *run, struct value string, struct value characters,
                          enum side sides);
struct value string_split(struct render_state *run, struct value string, struct value separator,
                          int64_t limit, enum side from);
struct value string_replace(struct render_state *run, struct value string, struct value old, struct value new,
                            int64_t limit);
struct value string_lines(struct render_state *run, struct value string, bool keep_ends);

/* Escapes HTML, unless the string is safe already. The result is safe. */
struct value string_escape(struct render_state *run, struct value string);

/* `string` as it goes into `host`: escaped if that is safe. */
static inline struct value string_within(struct render_state *run, struct value host, struct value string)
{
    return host.safe ? string_escape(run, string) : string;
}
