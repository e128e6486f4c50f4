#include "text/jinja/print.h"

#include <inttypes.h>
#include <math.h>

#include "text/jinja/compare.h"
#include "text/jinja/number.h"
#include "text/jinja/strings.h"
#include "text/jinja/unicode.h"
#include "text/tokenizer.h"

struct value value_str(struct render_state *run, struct value value)
{
    if (value.kind == KIND_STRING)
        return value;
    struct value text = value_text("");
    if (value.kind != KIND_UNDEFINED)
        value_print_repr(run, &text, value);
    return text;
}

void value_print_escape(struct render_state *run, struct value *text, int32_t code)
{
    string_print(run, text, code < 0x100 ? "\\x%02x" : code < 0x10000 ? "\\u%04x" : "\\U%08x", code);
}

/* Appends a backslash and a letter, if `code` is one of `codes`. */
static bool print_short_escape(struct render_state *run, struct value *text, int32_t code, const char *codes,
                               const char *letters)
{
    const char *found = code > 0 && code < 0x80 ? strchr(codes, code) : NULL;
    if (found)
        value_append(run, text, value_string((char[]){'\\', letters[found - codes]}, 2));
    return found;
}

static void repr_string(struct render_state *run, struct value *text, struct value string)
{
    bool double_quotes = memchr(string.text, '\'', string.size) && !memchr(string.text, '"', string.size);
    const char *quote = double_quotes ? "\"" : "'";
    string_append(run, text, string.safe ? "Markup(" : "");
    string_append(run, text, quote);
    run_spend(run, string.size);
    for (size_t at = 0; at < string.size;) {
        int32_t code = unicode_next(string, &at);
        if (print_short_escape(run, text, code, double_quotes ? "\\\n\r\t" : "\\\n\r\t'", "\\nrt'"))
            continue;
        if (unicode_is_printable(code) || code == TOKEN_BREAK_CODE)
            unicode_append(run, text, code);
        else
            value_print_escape(run, text, code);
    }
    string_append(run, text, quote);
    string_append(run, text, string.safe ? ")" : "");
}

static void repr_items(struct render_state *run, struct value *text, const char *open, struct value value,
                       const char *close)
{
    run_enter(run);
    string_append(run, text, open);
    for (size_t i = 0; i < value.size; i++) {
        string_append(run, text, i ? ", " : "");
        value_print_repr(run, text, value_item(value, i));
        if (value.kind == KIND_DICT) {
            string_append(run, text, ": ");
            value_print_repr(run, text, value.items[2 * i + 1]);
        }
    }
    string_append(run, text, close);
    run_leave(run);
}

void value_print_repr(struct render_state *run, struct value *text, struct value value)
{
    static const char *const brackets[][2] = {
        [KIND_LIST] = {"[", "]"},
        [KIND_DICT] = {"{", "}"},
        [KIND_KEYS] = {"dict_keys([", "])"},
        [KIND_VALUES] = {"dict_values([", "])"},
        [KIND_ITEMS] = {"dict_items([", "])"},
    };
    run_spend(run, 1);
    if (value.kind <= KIND_NONE)
        string_append(run, text, value.kind == KIND_NONE ? "None" : "Undefined");
    else if (value.kind == KIND_BOOLEAN)
        string_append(run, text, value.integer ? "True" : "False");
    else if (value.kind == KIND_INTEGER)
        string_print(run, text, "%" PRId64, value.integer);
    else if (value.kind == KIND_FLOAT && value.digits)
        value_append(run, text, value_text(value.digits));
    else if (value.kind == KIND_FLOAT)
        number_print_float(run, text, value.real);
    else if (value.kind == KIND_STRING)
        repr_string(run, text, value);
    else if (value.kind == KIND_TUPLE)
        repr_items(run, text, "(", value, value.size == 1 ? ",)" : ")");
    else if (value.kind == KIND_NAMESPACE)
        repr_items(run, text, "<Namespace {", *value.shared, "}>");
    else if (value.kind <= KIND_ITEMS && value.kind != KIND_RANGE)
        repr_items(run, text, brackets[value.kind][0], value, brackets[value.kind][1]);
    else /* for most of these Python prints an address */
        run_fail(run, "printing %s is not supported", value_kind_name(value));
}

struct json_printer {
    struct render_state *run;
    const struct json_style *style;
    struct value text;
    size_t level;
};

static void print_json(struct json_printer *printer, struct value value);

static void print_json_string(struct json_printer *printer, struct value string)
{
    struct render_state *run = printer->run;
    struct value *text = &printer->text;
    string_append(run, text, "\"");
    run_spend(run, string.size);
    for (size_t at = 0; at < string.size;) {
        int32_t code = unicode_next(string, &at);
        if (print_short_escape(run, text, code, "\"\\\n\r\t\b\f", "\"\\nrtbf"))
            continue;
        if (code >= ' ' && (code < 0x7f || !printer->style->ascii || code == TOKEN_BREAK_CODE))
            unicode_append(run, text, code);
        else if (code < 0x10000)
            string_print(run, text, "\\u%04x", code);
        else
            string_print(run, text, "\\u%04x\\u%04x", 0xd7c0 + (code >> 10), 0xdc00 + (code & 0x3ff));
    }
    string_append(run, text, "\"");
}

static void print_json_line(struct json_printer *printer)
{
    if (printer->style->indent.kind == KIND_NONE)
        return;
    string_append(printer->run, &printer->text, "\n");
    run_spend(printer->run, printer->level);
    for (size_t i = 0; i < printer->level; i++)
        value_append(printer->run, &printer->text, printer->style->indent);
}

static void print_json_key(struct json_printer *printer, struct value key)
{
    if (!value_between(key, KIND_NONE, KIND_STRING))
        value_refuse(printer->run, "make a JSON key of", key);
    const char *quote = key.kind == KIND_STRING ? "" : "\"";
    string_append(printer->run, &printer->text, quote);
    print_json(printer, key);
    string_append(printer->run, &printer->text, quote);
    value_append(printer->run, &printer->text, printer->style->colon);
}

static void print_json_items(struct json_printer *printer, struct value items)
{
    struct render_state *run = printer->run;
    bool object = items.kind == KIND_DICT;
    if (object) {
        struct value keys = items;
        items.kind = KIND_ITEMS;
        items = printer->style->sort_keys ? value_sorted(run, items, keys, false) : items;
    }
    run_enter(run);
    string_append(run, &printer->text, object ? "{" : "[");
    printer->level++;
    for (size_t i = 0; i < items.size; i++) {
        struct value item = value_item(items, i);
        if (i > 0)
            value_append(run, &printer->text, printer->style->comma);
        print_json_line(printer);
        if (object)
            print_json_key(printer, item.items[0]);
        print_json(printer, object ? item.items[1] : item);
    }
    printer->level--;
    if (items.size)
        print_json_line(printer);
    string_append(run, &printer->text, object ? "}" : "]");
    run_leave(run);
}

static void print_json(struct json_printer *printer, struct value value)
{
    struct render_state *run = printer->run;
    struct value *text = &printer->text;
    if (value.kind == KIND_NONE)
        string_append(run, text, "null");
    else if (value.kind == KIND_BOOLEAN)
        string_append(run, text, value.integer ? "true" : "false");
    else if (value.kind == KIND_FLOAT && !isfinite(value.real))
        string_append(run, text, isnan(value.real) ? "NaN" : value.real < 0 ? "-Infinity" : "Infinity");
    else if (value_is_number(value))
        value_print_repr(run, text, value);
    else if (value.kind == KIND_STRING)
        print_json_string(printer, value);
    else if (value.kind == KIND_LIST || value.kind == KIND_TUPLE || value.kind == KIND_DICT)
        print_json_items(printer, value);
    else
        value_refuse(run, "make JSON of", value);
}

struct value value_json(struct render_state *run, struct value value, const struct json_style *style)
{
    struct json_printer printer = {run, style, value_text(""), 0};
    print_json(&printer, value);
    return printer.text;
}
