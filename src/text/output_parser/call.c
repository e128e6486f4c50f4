/* JSON is copied here as text, so that a number keeps its digits and may be of any size. */
#include "text/output_parser/call.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>

#include "base/json.h"
#include "base/memory.h"
#include "text/output_parser/schema.h"
#include "text/output_parser/unclosed.h"

enum { MOST_DEPTH = 256 };

struct copier {
    struct span rest;
    struct buffer *copy;
    const json_t *schema;
    const struct markup *markup;
    bool python;  /* it takes Python's literals too */
    bool partial; /* the text goes on, and what was copied stays when that fails */
    struct descent path[MOST_DEPTH];
    size_t depth;
    size_t members;              /* of the outermost object, */
    struct span name, arguments; /* and the values of two of them */
};

static bool copy_value(struct copier *copier);

static struct span take(struct copier *copier, size_t size)
{
    struct span taken = span_between(copier->rest, 0, size);
    copier->rest = span_between(copier->rest, size, copier->rest.size);
    return taken;
}

static char next_byte(struct copier *copier)
{
    take(copier, skip_blanks(copier->rest, 0));
    return copier->rest.size ? copier->rest.data[0] : '\0';
}

static bool put(struct copier *copier, struct span text)
{
    return buffer_append(copier->copy, text.data, text.size);
}

/* Copies the first byte of `spaced` if it is next, and spaces it as templates do. */
static bool copy_sign(struct copier *copier, const char *spaced)
{
    return next_byte(copier) == spaced[0] && take(copier, 1).size && put(copier, span_of(spaced));
}

static bool put_string(struct copier *copier, struct span text)
{
    json_t *string = json_of_bytes(text.data, text.size);
    bool ok = json_append(copier->copy, string);
    json_decref(string);
    return ok;
}

static void put_string_start(struct copier *copier, struct span text)
{
    if (put_string(copier, text))
        buffer_truncate(copier->copy, copier->copy->size - 1);
}

/* As repr writes one. */
static json_t *decode_python_string(struct span token)
{
    struct buffer json = {0};
    bool closed = token.size > 1 && token.data[token.size - 1] == '\'';
    buffer_append_text(&json, "\"");
    for (size_t at = 1; closed && at < token.size - 1; at++) {
        char byte = token.data[at], escaped = (char)(byte == '\\' ? token.data[++at] : 0);
        if (escaped == 'x' || escaped == '\'' || byte == '"')
            buffer_append_text(&json, escaped == 'x' ? "\\u00" : escaped ? "'" : "\\\"");
        else
            buffer_append(&json, (char[]){byte, escaped}, escaped ? 2 : 1);
    }
    json_t *string =
        closed && buffer_append_text(&json, "\"") ? json_parse("a string", json.data, json.size) : NULL;
    buffer_free(&json);
    return string;
}

static bool is_gemma_string(struct span token)
{
    return span_starts_with(token, span_of(GEMMA_QUOTE));
}

/* What follows the quote that `text` starts with, up to the next or what may become one. */
static enum match find_gemma_content(struct span text, struct span *content)
{
    const struct span quote = span_of(GEMMA_QUOTE);
    size_t end = quote.size;
    enum match match = input_seek((struct input){.text = text}, &end, &quote, 1);
    *content = span_between(text, quote.size, end);
    return match;
}

static json_t *decode_string(struct span token)
{
    struct span content;
    if (is_gemma_string(token))
        return find_gemma_content(token, &content) == MATCH_YES ? json_of_bytes(content.data, content.size)
                                                                : NULL;
    if (token.size && token.data[0] == '\'')
        return decode_python_string(token);
    for (size_t at = 0; at < token.size; at++) /* json-c would take these */
        if ((unsigned char)token.data[at] < ' ')
            return NULL;
    return token.size && token.data[0] == '"' ? json_parse("a string", token.data, token.size) : NULL;
}

/* In JSON's spelling. */
static bool put_string_token(struct copier *copier, struct span token, const json_t *string)
{
    return token.data[0] == '"' ? put(copier, token) : put_string(copier, span_of_json(string));
}

static struct span take_token(struct copier *copier)
{
    char quote = next_byte(copier);
    struct span content;
    if (copier->markup->gemma && is_gemma_string(copier->rest))
        return take(copier, find_gemma_content(copier->rest, &content) == MATCH_YES
                                ? content.size + 2 * strlen(GEMMA_QUOTE)
                                : copier->rest.size);
    bool quoted = quote == '"' || (quote == '\'' && copier->python);
    const char *text = copier->rest.data;
    size_t size = quoted;
    while (size < copier->rest.size && (quoted ? text[size] != quote : !strchr(",:]} \t\n\r", text[size])))
        size += 1 + (quoted && text[size] == '\\');
    return take(copier, smaller(size + quoted, copier->rest.size));
}

static bool skip_one(struct span text, size_t *at, const char *set)
{
    bool found = *at < text.size && text.data[*at] && strchr(set, text.data[*at]);
    *at += found;
    return found;
}

static bool skip_digits(struct span text, size_t *at)
{
    size_t start = *at;
    while (*at < text.size && isdigit((unsigned char)text.data[*at]))
        ++*at;
    return *at > start;
}

/* Of a whole token or value, by its spelling. 0 if that is not JSON's. */
static unsigned spelled_type(struct span text)
{
    size_t at = 0;
    if (skip_one(text, &at, "\"[{"))
        return text.data[0] == '"' ? TYPE_STRING : text.data[0] == '[' ? TYPE_ARRAY : TYPE_OBJECT;
    if (span_equals(text, span_of("true")) || span_equals(text, span_of("false")))
        return TYPE_BOOLEAN;
    if (span_equals(text, span_of("null")))
        return TYPE_NULL;
    skip_one(text, &at, "-");
    if (!skip_one(text, &at, "0") && !skip_digits(text, &at))
        return 0;
    size_t whole = at;
    if (skip_one(text, &at, ".") && !skip_digits(text, &at))
        return 0;
    if (skip_one(text, &at, "eE") && (skip_one(text, &at, "+-"), !skip_digits(text, &at)))
        return 0;
    return at < text.size ? 0 : at == whole ? TYPE_INTEGER : TYPE_FRACTION;
}

/* Copies `text` if all of it is one value of one of the `types`, and otherwise nothing. */
static bool copy_whole(struct copier *copier, struct span text, unsigned types)
{
    struct span rest = copier->rest;
    size_t start = copier->copy->size;
    bool partial = copier->partial;
    copier->partial = false;
    copier->rest = trim_blanks(text);
    bool ok = types && copy_value(copier) && !copier->rest.size &&
              spelled_type((struct span){copier->copy->data + start, copier->copy->size - start}) & types;
    if (!ok)
        buffer_truncate(copier->copy, start);
    copier->rest = rest;
    copier->partial = partial;
    return ok;
}

/* Copies what is spelled in a string that the schema has no place for. Some templates spell as Python does.
 */
static bool copy_unquoted(struct copier *copier, struct span text, unsigned types)
{
    bool python = copier->python;
    copier->python = true;
    bool ok = copy_whole(copier, text, types);
    copier->python = python;
    return ok;
}

static struct span in_json_spelling(struct span token)
{
    static const char *const words[][2] = {{"True", "true"}, {"False", "false"}, {"None", "null"}};
    for (size_t i = 0; i < COUNT_OF(words); i++)
        if (span_equals(token, span_of(words[i][0])))
            return span_of(words[i][1]);
    return token;
}

static bool put_as_integer(struct copier *copier, struct span number)
{
    size_t start = copier->copy->size;
    if (!put(copier, number))
        return false;
    double value = strtod(copier->copy->data + start, NULL);
    if (value != trunc(value) || fabs(value) >= 0x1p53)
        return true;
    buffer_truncate(copier->copy, start);
    return buffer_print(copier->copy, "%lld", (long long)value);
}

static bool copy_scalar(struct copier *copier)
{
    struct span token = copier->python ? in_json_spelling(take_token(copier)) : take_token(copier);
    bool gemma = copier->markup->gemma && is_gemma_string(token);
    unsigned type = gemma || (copier->python && span_starts_with(token, span_of("'"))) ? TYPE_STRING
                                                                                       : spelled_type(token),
             types = argument_types(copier->schema, copier->path, copier->depth, (struct span){0});
    if (copier->partial && !copier->rest.size) {
        if (types & TYPE_STRING && span_starts_with(token, span_of("\"")))
            put(copier, token);
        if (types & TYPE_STRING && gemma) {
            find_gemma_content(token, &token);
            put_string_start(copier, token);
        }
        return false;
    }
    if (type == TYPE_STRING) {
        json_t *string = decode_string(token);
        bool ok = string && ((!(types & TYPE_STRING) && copy_unquoted(copier, span_of_json(string), types)) ||
                             put_string_token(copier, token, string));
        json_decref(string);
        return ok;
    }
    if (type == TYPE_FRACTION && (types & TYPE_NUMBER) == TYPE_INTEGER)
        return put_as_integer(copier, token);
    bool misplaced = type != TYPE_NULL && !(types & type) && types & TYPE_STRING;
    return type && (misplaced ? put_string(copier, token) : put(copier, token));
}

static bool copy_inner(struct copier *copier, struct descent step)
{
    if (copier->depth == MOST_DEPTH)
        return false;
    copier->path[copier->depth++] = step;
    bool ok = copy_value(copier);
    copier->depth--;
    return ok;
}

/* In Gemma's notation a key is whatever stands before its colon. */
static json_t *take_key(struct copier *copier, struct span *token)
{
    char first = next_byte(copier);
    const char *colon = copier->markup->gemma && !strchr("\"'<", first)
                            ? memchr(copier->rest.data, ':', copier->rest.size)
                            : NULL;
    *token = colon ? trim_blanks(take(copier, colon - copier->rest.data)) : take_token(copier);
    if (!colon)
        return copier->python || first == '"' ? decode_string(*token) : NULL;
    for (size_t at = 0; at < token->size; at++)
        if (strchr(",{}[]", token->data[at]))
            return NULL;
    return json_of_bytes(token->data, token->size);
}

static bool copy_member(struct copier *copier)
{
    struct span token;
    json_t *string = take_key(copier, &token);
    const char *key = json_string_value(string);
    bool ok = key && put_string_token(copier, token, string) && copy_sign(copier, ": ");
    const char *start = copier->rest.data;
    bool keyed = ok;
    ok = ok && copy_inner(copier, (struct descent){.key = key});
    if ((ok || (keyed && copier->partial)) && copier->depth == 0) {
        struct span value = trim_blanks((struct span){start, copier->rest.data - start});
        value.size = ok ? value.size : (size_t)(copier->rest.data + copier->rest.size - value.data);
        copier->members++;
        if (strcmp(key, "name") == 0)
            copier->name = value;
        else if (strcmp(key, "arguments") == 0 || strcmp(key, "parameters") == 0)
            copier->arguments = value;
    }
    json_decref(string);
    return ok;
}

static bool copy_value(struct copier *copier)
{
    bool object = copy_sign(copier, "{");
    if (!object && !copy_sign(copier, "["))
        return copy_scalar(copier);
    for (size_t i = 0; !copy_sign(copier, object ? "}" : "]"); i++)
        if ((i && !copy_sign(copier, ", ")) ||
            !(object ? copy_member(copier) : copy_inner(copier, (struct descent){.index = i})))
            return false;
    return true;
}

/* A value without quotes is a string only if the schema, or the parameter's own tag, leaves nothing else. */
static unsigned types_beside_string(unsigned types, struct span is_string)
{
    return span_equals(is_string, span_of("true"))    ? 0
           : span_equals(is_string, span_of("false")) ? types
                                                      : types & ~TYPE_STRING;
}

static bool copy_bare(struct copier *copier, struct span value, struct span is_string);

static bool copy_keyed(struct copier *copier, struct descent step, struct span value)
{
    if (copier->depth == MOST_DEPTH ||
        (step.key && !(put_string(copier, span_of(step.key)) && put(copier, span_of(": ")))))
        return false;
    copier->path[copier->depth++] = step;
    bool ok = copy_bare(copier, value, (struct span){0});
    copier->depth--;
    return ok;
}

/* A value that is parameters again. They are an array's items, unless the schema allows only an object. */
static bool copy_nested(struct copier *copier, struct span text, unsigned types)
{
    struct scan scan = {0};
    bool ok = true, array = false;
    for (size_t i = 0, at = 0; ok && at < text.size; i++, at = skip_blanks(text, scan.at)) {
        scan_begin(&scan, copier->markup, copier->markup->parameter, "", at);
        ok = scan_run(&scan, (struct input){text, true, false}) == MATCH_YES;
        struct span name = span_in(text, scan.parameter.key);
        bool item = span_equals(name, span_of("item"));
        array = i ? array : item && (types & (TYPE_ARRAY | TYPE_OBJECT)) != TYPE_OBJECT;
        char *key = ok ? format_text("%.*s", (int)name.size, name.data) : NULL;
        ok = key && (item || !array) &&
             put(copier, span_of(i       ? ", "
                                 : array ? "["
                                         : "{")) &&
             copy_keyed(copier, (struct descent){array ? NULL : key, i}, span_in(text, scan.parameter.value));
        deallocate(key);
    }
    buffer_free(&scan.parameters);
    return ok && put(copier, span_of(array ? "]" : "}"));
}

static bool copy_bare(struct copier *copier, struct span value, struct span is_string)
{
    unsigned types = argument_types(copier->schema, copier->path, copier->depth, value);
    if (copier->markup->nested) {
        struct span inner = trim_blanks(value), opener = first_word(copier->markup->parameter);
        if (memmem(inner.data, inner.size, opener.data, opener.size))
            return copy_nested(copier, inner, types);
        if (!inner.size && !(types & TYPE_STRING) && types & (TYPE_ARRAY | TYPE_OBJECT))
            return put(copier, span_of(types & TYPE_ARRAY ? "[]" : "{}"));
    }
    return (types & TYPE_STRING ? copy_whole(copier, value, types_beside_string(types, is_string))
                                : copy_unquoted(copier, value, types)) ||
           put_string(copier, value);
}

/* Of a value that goes on, if it is sure to be a string. */
static void copy_bare_start(struct copier *copier, struct span start, struct span is_string)
{
    unsigned types = argument_types(copier->schema, copier->path, copier->depth, (struct span){0});
    struct span word = trim_blanks(start);
    bool is_no_json = word.size > strlen("false") && !strchr("{[\"-0123456789", word.data[0]);
    if (types & TYPE_STRING && (is_no_json || !types_beside_string(types, is_string)))
        put_string_start(copier, start);
}

static bool copy_parameter(struct copier *copier, struct span text, const struct tool_parameter *parameter,
                           bool whole)
{
    struct span name = trim_blanks(span_in(text, parameter->key)), value = span_in(text, parameter->value),
                is_string = span_in(text, parameter->is_string);
    char *key = format_text("%.*s", (int)name.size, name.data);
    copier->path[0].key = key;
    copier->depth = 1;
    bool ok = key && put(copier, span_of(copier->members++ ? ", " : "")) && put_string(copier, name) &&
              put(copier, span_of(": "));
    if (ok && whole)
        ok = copy_bare(copier, value, is_string);
    else if (ok)
        copy_bare_start(copier, value, is_string);
    deallocate(key);
    return ok;
}

static bool copy_parameters(struct copier *copier, const struct scan *scan, struct span text)
{
    struct buffer list = {0};
    bool ok = !scan->parameters.failed &&
              parameters_separate(scan, text, json_member(copier->schema, "properties"), &list) &&
              put(copier, span_of("{"));
    const struct tool_parameter *parameters = (const void *)list.data;
    for (size_t i = 0; ok && i < list.size / sizeof *parameters; i++)
        ok = copy_parameter(copier, text, &parameters[i], true);
    copier->copy->failed |= list.failed;
    buffer_free(&list);
    return ok && put(copier, span_of("}"));
}

/* A value is certain up to its first tag. It is whole if that is its closing tag, and the scan has gone
 * beyond. */
static void copy_parameters_start(struct copier *copier, const struct scan *scan, struct span text)
{
    const struct markup *markup = scan->markup;
    const char *slot = strchr(markup->parameter, SLOT_VALUE);
    const struct span tags[] = {first_word(slot + 1), first_word(markup->parameter),
                                first_word(markup_call_tail(markup))};
    const struct tool_parameter *scanned = (const void *)scan->parameters.data;
    size_t count = scan->parameters.size / sizeof *scanned,
           settled =
               count - (count && (*scan->step == SLOT_PARAMETERS || (markup->nested && scan->step != slot)));
    bool whole = put(copier, span_of("{"));
    for (size_t i = 0; whole && i < count + (scan->step == slot); i++) {
        struct tool_parameter parameter = i < count ? scanned[i] : scan->parameter;
        struct text_range *value = &parameter.value;
        if (i == count)
            value->start =
                scan->start + (slot[1] == '\n' && scan->start < text.size && text.data[scan->start] == '\n');
        size_t end = value->start;
        input_seek((struct input){.text = text}, &end, tags, COUNT_OF(tags));
        if (!(whole = i < settled && (end >= value->end || markup->nested))) {
            value->end = end;
            trim_unclosed(text, value);
        }
        whole &= copy_parameter(copier, text, &parameter, whole);
    }
}

static const json_t *find_labelled(const json_t *tools, struct span label, const char *id_mark)
{
    for (size_t end = label.size; id_mark && end-- > 0;)
        if (span_starts_with(span_between(label, end, label.size), span_of(id_mark)))
            return tool_find(tools, span_between(label, 0, end));
    return tool_find(tools, label);
}

static const json_t *find_named(const struct copier *copier, const json_t *tools)
{
    json_t *name = decode_string(copier->name);
    const json_t *tool = tool_find(tools, span_of_json(name));
    json_decref(name);
    return tool;
}

/* Narrows `json` from an object of a name and arguments to those arguments. */
static const json_t *find_in_object(struct copier *copier, const json_t *tools, struct span *json)
{
    if (!copy_whole(copier, *json, TYPE_OBJECT) || (!copier->arguments.data && copier->members > 1))
        return NULL;
    *json = copier->arguments.data && spelled_type(in_json_spelling(copier->arguments)) != TYPE_NULL
                ? copier->arguments
                : span_of("{}");
    buffer_truncate(copier->copy, 0);
    return find_named(copier, tools);
}

/* Gemma's template writes None. */
static bool takes_python(const struct scan *scan)
{
    return scan->markup->gemma || (scan->lenient && !scan->markup->parameter);
}

const char *call_read(const struct scan *scan, struct span text, const json_t *tools,
                      struct buffer *arguments)
{
    const struct markup *markup = scan->markup;
    struct copier copier = {.copy = arguments, .markup = markup, .python = takes_python(scan)};
    struct span json = span_in(text, scan->json);
    buffer_truncate(arguments, 0);
    const json_t *tool = markup->arguments_key
                             ? find_in_object(&copier, tools, &json)
                             : find_labelled(tools, trim_blanks(span_in(text, scan->name)), markup->id_mark);
    copier.schema = json_member(tool, "parameters");
    json_t *encoded = decode_string(json); /* some models write the arguments as their clients do */
    bool ok = tool &&
              (markup->parameter ? copy_parameters(&copier, scan, text)
                                 : copy_whole(&copier, encoded ? span_of_json(encoded) : json, TYPE_OBJECT));
    json_decref(encoded);
    return ok ? json_text(tool, "name") : NULL;
}

const char *call_read_start(const struct scan *scan, struct span text, const json_t *tools,
                            struct buffer *arguments)
{
    const struct markup *markup = scan->markup;
    struct copier copier = {
        .copy = arguments, .markup = markup, .python = takes_python(scan), .partial = !markup->parameter};
    bool in_json = !markup->parameter && scan->phase == IN_JSON;
    copier.rest = span_in(text, in_json ? (struct text_range){scan->start, scan->at} : scan->json);
    const json_t *tool;
    if (markup->arguments_key) {
        copy_value(&copier);
        tool = find_named(&copier, tools);
        copier.rest = copier.arguments;
    } else {
        tool = find_labelled(tools, trim_blanks(span_in(text, scan->name)), markup->id_mark);
    }
    copier.schema = json_member(tool, "parameters");
    buffer_truncate(arguments, 0);
    if (tool && markup->parameter)
        copy_parameters_start(&copier, scan, text);
    else if (tool && copier.rest.size && next_byte(&copier) == '{' && copy_value(&copier))
        buffer_truncate(arguments, arguments->size - 1);
    return json_text(tool, "name");
}
