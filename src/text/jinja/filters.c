/* Filters of text and numbers. */
#include "text/jinja/builtin.h"

#include <math.h>

#include "text/jinja/number.h"
#include "text/jinja/operators.h"
#include "text/jinja/print.h"
#include "text/jinja/strings.h"
#include "text/jinja/unicode.h"

static struct value filter_string(const struct jinja_call *call)
{
    return value_str(call->run, call->self);
}

static struct value filter_default(const struct jinja_call *call)
{
    bool missing =
        call->self.kind == KIND_UNDEFINED || (value_truth(call->argument[1]) && !value_truth(call->self));
    return !missing ? call->self : call->given[0] ? call->argument[0] : value_text("");
}

static struct value filter_safe(const struct jinja_call *call)
{
    struct value string = filter_string(call);
    string.safe = true;
    return string;
}

static struct value filter_escape(const struct jinja_call *call)
{
    return string_escape(call->run, filter_string(call));
}

static struct value filter_recase(const struct jinja_call *call)
{
    return unicode_recase(call->run, filter_string(call), call->variant);
}

static struct value filter_trim(const struct jinja_call *call)
{
    return string_strip(call->run, filter_string(call), call->argument[0], BOTH);
}

static struct value filter_replace(const struct jinja_call *call)
{
    struct render_state *run = call->run;
    struct value string = filter_string(call);
    string.safe = false;
    return string_replace(run, string, value_str(run, call->argument[0]), value_str(run, call->argument[1]),
                          call_integer(call, 2, -1));
}

static struct value filter_format(const struct jinja_call *call)
{
    if (call->positional.size && call->named.size)
        run_fail(call->run, "'format' takes arguments with names or without, but not both");
    return value_format_percent(call->run, filter_string(call),
                                call->named.size ? call->named : call->positional);
}

static struct value filter_wordcount(const struct jinja_call *call)
{
    struct value string = filter_string(call);
    int64_t count = 0;
    bool inside = false;
    run_spend(call->run, string.size);
    for (size_t at = 0; at < string.size;) {
        int32_t code = unicode_next(string, &at);
        bool word = code == '_' || unicode_is_alphanumeric(code);
        count += word && !inside;
        inside = word;
    }
    return value_integer(count);
}

/* A width is a count of spaces, or the text itself. */
static struct value indentation(struct render_state *run, struct value width)
{
    return width.kind == KIND_STRING ? width : value_operate(run, value_text(" "), MULTIPLY, width);
}

static struct value filter_indent(const struct jinja_call *call)
{
    struct render_state *run = call->run;
    struct value indent = indentation(run, call->given[0] ? call->argument[0] : value_integer(4));
    struct value string = value_as_string(run, call->self), result = value_text("");
    string_append(run, &string, "\n");
    struct value lines = string_lines(run, string, false);
    for (size_t i = 0; i < lines.size; i++) {
        string_append(run, &result, i ? "\n" : "");
        if (i ? lines.items[i].size || value_truth(call->argument[2]) : value_truth(call->argument[1]))
            value_append(run, &result, indent);
        value_append(run, &result, lines.items[i]);
    }
    result.safe = string.safe;
    return result;
}

static struct value filter_tojson(const struct jinja_call *call)
{
    struct render_state *run = call->run;
    struct json_style style = {
        .indent = call->argument[1],
        .comma = value_text(", "),
        .colon = value_text(": "),
        .ascii = value_truth(call->argument[0]),
        .sort_keys = value_truth(call->argument[3]),
    };
    if (style.indent.kind != KIND_NONE && call->self.kind != KIND_STRING) {
        style.indent = indentation(run, style.indent);
        style.comma = value_text(",");
    }
    if (call->argument[2].kind != KIND_NONE) {
        struct value pair = value_sequence(run, call->argument[2]);
        if (pair.size != 2)
            run_fail(run, "'tojson' needs two separators");
        style.comma = value_as_string(run, value_item(pair, 0));
        style.colon = value_as_string(run, value_item(pair, 1));
    }
    return value_json(run, call->self, &style);
}

/* Undefined if Python's float would refuse the value. */
static struct value to_float(struct render_state *run, struct value value)
{
    if (value.kind == KIND_STRING)
        return number_read_float(run, value);
    if (value.kind != KIND_UNDEFINED && !value_is_number(value))
        return value_empty(KIND_UNDEFINED);
    return value_float(value_as_float(run, value));
}

static struct value filter_float(const struct jinja_call *call)
{
    struct value number = to_float(call->run, call->self);
    return number.kind == KIND_FLOAT ? number : call->given[0] ? call->argument[0] : value_float(0);
}

static struct value filter_int(const struct jinja_call *call)
{
    struct value value = call->self, number = value_empty(KIND_UNDEFINED);
    if (value_is_whole(value))
        return value_integer(value.integer);
    int64_t base = call_integer(call, 1, 10);
    if (value.kind == KIND_STRING && base >= 0 && base != 1 && base <= 36)
        number = number_read_integer(call->run, value, (int)base);
    if (number.kind == KIND_INTEGER)
        return number;
    number = to_float(call->run, value);
    if (number.kind == KIND_FLOAT && (value.kind == KIND_FLOAT ? !isnan(number.real) : isfinite(number.real)))
        return value_integer(number_truncate(call->run, number.real));
    return call->given[0] ? call->argument[0] : value_integer(0);
}

static struct value filter_abs(const struct jinja_call *call)
{
    return value_signed(call->run, call->self, signbit(value_as_float(call->run, call->self)));
}

static struct value filter_round(const struct jinja_call *call)
{
    struct render_state *run = call->run;
    struct value method = call->given[1] ? value_as_string(run, call->argument[1]) : value_text("common");
    int64_t precision = call_integer(call, 0, 0);
    double real = value_as_float(run, call->self);
    if (precision < 0 || precision > 18)
        run_fail(run, "rounding to %lld places is not supported", (long long)precision);
    if (value_spells(method, "ceil") || value_spells(method, "floor")) {
        double scale = pow(10, (double)precision), scaled = real * scale;
        return value_float(
            (double)number_truncate(run, value_spells(method, "ceil") ? ceil(scaled) : floor(scaled)) /
            scale);
    }
    if (!value_spells(method, "common"))
        builtin_refuse(run, "rounding method", method);
    if (value_is_whole(call->self))
        return value_integer(call->self.integer);
    struct value digits = value_text(""); /* printf rounds the exact value, as Python does */
    string_print(run, &digits, "%.*f", (int)precision, real);
    return number_read_float(run, digits);
}

const struct builtin *builtin_filter(struct value name)
{
    static const struct builtin filters[] = {
        {"abs", "", filter_abs, 0},
        {"capitalize", "", filter_recase, CASE_CAPITALIZE},
        {"d", "?default_value ?boolean", filter_default, 0},
        {"default", "?default_value ?boolean", filter_default, 0},
        {"e", "", filter_escape, 0},
        {"escape", "", filter_escape, 0},
        {"float", "?default", filter_float, 0},
        {"format", NULL, filter_format, 0},
        {"indent", "?width ?first ?blank", filter_indent, 0},
        {"int", "?default ?base", filter_int, 0},
        {"lower", "", filter_recase, CASE_LOWER},
        {"replace", "old new ?count", filter_replace, 0},
        {"round", "?precision ?method", filter_round, 0},
        {"safe", "", filter_safe, 0},
        {"string", "", filter_string, 0},
        {"title", "", filter_recase, CASE_WORDS},
        {"tojson", "?ensure_ascii ?indent ?separators ?sort_keys", filter_tojson, 0},
        {"trim", "?chars", filter_trim, 0},
        {"upper", "", filter_recase, CASE_UPPER},
        {"wordcount", "", filter_wordcount, 0},
    };
    const struct builtin *filter = builtin_find(filters, COUNT_OF(filters), name);
    return filter ? filter : builtin_sequence_filter(name);
}
