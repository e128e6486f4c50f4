/* Values as text: Python's str, repr, json.dumps and its two ways to format. */
#pragma once

#include "text/jinja/value.h"

struct value value_str(struct render_state *run, struct value value); /* a safe string stays safe */
void value_print_repr(struct render_state *run, struct value *text, struct value value);

/* Appends \xe9, \u20ac or \U0001f600. */
void value_print_escape(struct render_state *run, struct value *text, int32_t code);

struct json_style {
    struct value indent; /* a string, or none for one line */
    struct value comma, colon;
    bool ascii, sort_keys;
};

struct value value_json(struct render_state *run, struct value value, const struct json_style *style);

/* `format % operand` and `format.format(...)`. */
struct value value_format_percent(struct render_state *run, struct value format, struct value operand);
struct value value_format_braces(struct render_state *run, struct value format, struct value positional,
                                 struct value named);
