#include "text/output_parser/unclosed.h"

#include "base/memory.h"

static bool has_key(const struct buffer *list, struct span text, struct span key)
{
    const struct tool_parameter *parameters = (const void *)list->data;
    for (size_t i = 0; i < list->size / sizeof *parameters; i++)
        if (span_equals(trim_blanks(span_in(text, parameters[i].key)), key))
            return true;
    return false;
}

static bool is_declared(const json_t *properties, struct span key)
{
    for (json_entry *entry = json_first(properties); entry; entry = json_next(entry))
        if (span_equals(span_of(json_key(entry)), key))
            return true;
    return false;
}

/* Reads an opening tag at `at`, and takes the rest of the input as its value. */
static bool read_opening(const struct markup *markup, struct input input, size_t at,
                         struct tool_parameter *parameter)
{
    char pattern[128] = "";
    size_t size = strchr(markup->parameter, SLOT_VALUE) - markup->parameter;
    struct scan scan = {0};
    scan_begin(&scan, markup, memcpy(pattern, markup->parameter, size), "", at);
    if (scan_run(&scan, input) != MATCH_YES)
        return false;
    bool padded = pattern[size - 1] == '\n' && scan.at < input.text.size && input.text.data[scan.at] == '\n';
    *parameter = scan.parameter;
    parameter->value = (struct text_range){scan.at + padded, input.text.size};
    return true;
}

static size_t find(struct input input, size_t at, struct span word)
{
    input_seek(input, &at, &word, 1);
    return at;
}

/* GLM has two more tags between a key and its value, either of which shows a parameter. */
static bool has_value_tag(const struct markup *markup, struct input input, size_t at)
{
    const char *slot = strchr(markup->parameter, SLOT_VALUE);
    for (const char *tag = strchr(markup->parameter, SLOT_KEY); tag < slot; tag++)
        if (*tag == '<' && find(input, at, first_word(tag)) < input.text.size)
            return true;
    return false;
}

/* An opening tag is only quoted if its closing tag is too. Otherwise it starts a parameter if the tool has
 * one of that name, which the call lacks so far. Any other leaves doubt if it starts a line, or follows other
 * tags. */
static bool separate(const struct scan *scan, struct span text, const json_t *properties,
                     struct tool_parameter outer, struct buffer *parameters)
{
    const struct markup *markup = scan->markup;
    const struct input input = {span_between(text, 0, outer.value.end), true, false};
    const struct span opener = first_word(markup->parameter),
                      closer = first_word(strchr(markup->parameter, SLOT_VALUE) + 1);
    const char *inner_call = markup_inner_call(markup);
    size_t at = outer.value.start,
           first_tag = smaller(find(input, at, first_word(markup_call_tail(markup))),
                               find(input, at, first_word(inner_call ? inner_call : markup->call)));
    for (size_t next; (next = find(input, at, closer)) < input.text.size;) {
        at = next + closer.size;
        first_tag = smaller(first_tag, next);
    }
    for (; (at = find(input, at, opener)) < input.text.size; at++) {
        struct tool_parameter inner;
        if (at < outer.value.start)
            continue;
        if (!read_opening(markup, input, at, &inner)) {
            if (has_value_tag(markup, input, at))
                return false;
            continue;
        }
        struct span key = trim_blanks(span_in(text, inner.key));
        bool after_newline = at > outer.value.start && text.data[at - 1] == '\n';
        if (at < first_tag && is_declared(properties, key) && !has_key(&scan->parameters, text, key) &&
            !has_key(parameters, text, key) && !span_equals(trim_blanks(span_in(text, outer.key)), key)) {
            outer.value.end = at;
            trim_unclosed(text, &outer.value);
            buffer_append(parameters, &outer, sizeof outer);
            outer = inner;
        } else if (after_newline || at == outer.value.start || at > first_tag) {
            return false;
        }
    }
    return buffer_append(parameters, &outer, sizeof outer);
}

bool parameters_separate(const struct scan *scan, struct span text, const json_t *properties,
                         struct buffer *parameters)
{
    const struct tool_parameter *scanned = (const void *)scan->parameters.data;
    for (size_t i = 0; i < scan->parameters.size / sizeof *scanned; i++)
        if (scan->lenient && !scan->markup->nested ? !separate(scan, text, properties, scanned[i], parameters)
                                                   : !buffer_append(parameters, &scanned[i], sizeof *scanned))
            return false;
    return true;
}
