#include "text/jinja/print.h"

#include <math.h>
#include <stdio.h>

#include "text/jinja/number.h"
#include "text/jinja/strings.h"

/* `options` are the flags, width and precision between the percent sign and `letter`. */
static struct value convert(struct render_state *run, const char *options, char letter, struct value value)
{
    struct value text = value_text("");
    char format[32];
    if (letter == 's' && !*options) {
        text = value_str(run, value);
    } else if (letter == 'r' && !*options) {
        value_print_repr(run, &text, value);
    } else if ((letter == 'd' || letter == 'i') && !strchr(options, '.')) {
        snprintf(format, sizeof format, "%%%slld", options);
        int64_t whole =
            value.kind == KIND_FLOAT ? number_truncate(run, value.real) : value_as_integer(run, value);
        string_print(run, &text, format, (long long)whole);
    } else if (letter && strchr("efg", letter)) {
        snprintf(format, sizeof format, "%%%s%c", options, letter);
        double real = value_as_float(run, value);
        string_print(run, &text, format, isnan(real) ? fabs(real) : real);
    } else {
        run_fail(run, "the format '%%%s%.1s' is not supported", options, letter & 0x80 ? "" : &letter);
    }
    return text;
}

/* Moves over at most three of `characters`. */
static size_t skip_few(const char *text, size_t at, const char *characters)
{
    return at + smaller(strspn(text + at, characters), 3);
}

struct value value_format_percent(struct render_state *run, struct value format, struct value operand)
{
    struct value result = value_text(""), values = operand;
    if (operand.kind != KIND_TUPLE)
        values = (struct value){.kind = KIND_TUPLE, .size = 1, .items = &operand};
    const char *text = string_terminated(run, format);
    size_t used = 0, at = 0;
    for (size_t mark; (mark = string_find(run, format, at, value_text("%"))) != NOT_FOUND; at++) {
        value_append(run, &result, string_part(format, at, mark));
        if (text[at = mark + 1] == '%') {
            string_append(run, &result, "%");
            continue;
        }
        const struct value *value = used < values.size ? &values.items[used++] : NULL;
        if (text[at] == '(' && operand.kind == KIND_DICT) {
            size_t close = string_find(run, format, at, value_text(")"));
            value = close == NOT_FOUND ? NULL : dict_find(run, operand, string_part(format, at + 1, close));
            at = close + 1;
        }
        if (!value)
            run_fail(run, "the format '%.*s' lacks a value", SPELLED(format));
        size_t start = at;
        at = skip_few(text, skip_few(text, at, "-+ 0"), "0123456789");
        at = text[at] == '.' ? skip_few(text, at + 1, "0123456789") : at;
        const char *options = string_terminated(run, string_part(format, start, at));
        value_append(run, &result, string_within(run, format, convert(run, options, text[at], *value)));
    }
    /* Python takes whatever can be indexed for a mapping, whose values need not be used. */
    bool mapping = operand.kind == KIND_DICT || operand.kind == KIND_LIST || operand.kind == KIND_RANGE ||
                   operand.kind == KIND_UNDEFINED;
    if (used < values.size && !mapping)
        run_fail(run, "the format '%.*s' is given too many values", SPELLED(format));
    value_append(run, &result, string_part(format, at, format.size));
    result.safe = format.safe;
    return result;
}

static struct value field_value(struct render_state *run, struct value field, size_t *next,
                                struct value positional, struct value named)
{
    if (strpbrk(string_terminated(run, field), ":!.[{"))
        run_fail(run, "the format '{%.*s}' is not supported", SPELLED(field));
    struct value index = field.size ? number_read_integer(run, field, 10) : value_integer((int64_t)(*next)++);
    if (index.kind == KIND_INTEGER && (uint64_t)index.integer < positional.size)
        return positional.items[index.integer];
    const struct value *value = dict_find(run, named, field);
    if (!value)
        run_fail(run, "the format '{%.*s}' lacks a value", SPELLED(field));
    return *value;
}

struct value value_format_braces(struct render_state *run, struct value format, struct value positional,
                                 struct value named)
{
    struct value result = value_text("");
    for (size_t at = 0, next = 0; at < format.size; at++) {
        char byte = format.text[at];
        bool brace = byte == '{' || byte == '}';
        if (!brace || (at + 1 < format.size && format.text[at + 1] == byte)) {
            value_append(run, &result, value_string(&byte, 1));
            at += brace;
            continue;
        }
        size_t close = byte == '{' ? string_find(run, format, at, value_text("}")) : NOT_FOUND;
        if (close == NOT_FOUND)
            run_fail(run, "the format '%.*s' has a single '%c'", SPELLED(format), byte);
        struct value value = field_value(run, string_part(format, at + 1, close), &next, positional, named);
        value_append(run, &result, string_within(run, format, value_str(run, value)));
        at = close;
    }
    result.safe = format.safe;
    return result;
}
