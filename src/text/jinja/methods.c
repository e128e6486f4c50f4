/* The methods of strings, lists, dicts and loops. */
#include "text/jinja/builtin.h"

#include "text/jinja/compare.h"
#include "text/jinja/evaluate.h"
#include "text/jinja/operators.h"
#include "text/jinja/print.h"
#include "text/jinja/strings.h"
#include "text/jinja/unicode.h"

static struct value string_argument(const struct jinja_call *call, size_t index)
{
    return value_as_string(call->run, call->argument[index]);
}

static struct value method_strip(const struct jinja_call *call)
{
    return string_strip(call->run, call->self, call->argument[0], call->variant);
}

static struct value method_split(const struct jinja_call *call)
{
    return string_split(call->run, call->self, call->argument[0], call_integer(call, 1, -1), call->variant);
}

static struct value method_splitlines(const struct jinja_call *call)
{
    return string_lines(call->run, call->self, value_truth(call->argument[0]));
}

static struct value method_recase(const struct jinja_call *call)
{
    return unicode_recase(call->run, call->self, call->variant);
}

static struct value method_has_case(const struct jinja_call *call)
{
    return value_boolean(unicode_has_case(call->run, call->self, call->variant));
}

enum { LETTERS, DIGITS, ALPHANUMERIC, SPACES };

static struct value method_consists_of(const struct jinja_call *call)
{
    static bool (*const classes[])(int32_t) = {unicode_is_letter, unicode_is_digit, unicode_is_alphanumeric,
                                               unicode_is_space};
    bool all = call->self.size > 0;
    for (size_t at = 0; all && at < call->self.size; run_spend(call->run, 1))
        all = classes[call->variant](unicode_next(call->self, &at));
    return value_boolean(all);
}

static struct value method_replace(const struct jinja_call *call)
{
    struct value new = call->self.safe ? string_escape(call->run, value_str(call->run, call->argument[1]))
                                       : string_argument(call, 1);
    return string_replace(call->run, call->self, string_argument(call, 0), new, call_integer(call, 2, -1));
}

/* The part of the string between a search's optional start and end. Undefined if those leave no place
 * even for an empty match. */
static struct value searched_part(const struct jinja_call *call)
{
    if (!call->given[1] && !call->given[2])
        return call->self;
    int64_t length = (int64_t)value_length(call->run, call->self);
    int64_t start = call_integer(call, 1, 0), end = call_integer(call, 2, length);
    start += start < 0 ? length : 0;
    end += end < 0 ? length : 0;
    if (start > length || (start > 0 && start > end))
        return value_empty(KIND_UNDEFINED);
    struct value bounds[] = {call->argument[1], call->argument[2], value_empty(KIND_NONE)};
    struct value part = value_slice(call->run, call->self, bounds);
    part.text = call->self.text + string_offset(call->run, call->self, start > 0 ? start : 0);
    return part;
}

static struct value method_has_affix(const struct jinja_call *call)
{
    struct value part = searched_part(call), affixes = call->argument[0];
    bool several = affixes.kind == KIND_TUPLE;
    for (size_t i = 0; i < (several ? affixes.size : 1); i++) {
        struct value affix = value_as_string(call->run, several ? affixes.items[i] : affixes);
        if (part.kind == KIND_STRING && string_has_affix(call->run, part, affix, call->variant))
            return value_boolean(true);
    }
    return value_boolean(false);
}

static struct value method_remove_affix(const struct jinja_call *call)
{
    struct value string = call->self, affix = string_argument(call, 0);
    if (!string_has_affix(call->run, string, affix, call->variant))
        return string;
    return call->variant == LEFT ? string_part(string, affix.size, string.size)
                                 : string_part(string, 0, string.size - affix.size);
}

static struct value method_find(const struct jinja_call *call)
{
    struct value part = searched_part(call), wanted = string_argument(call, 0);
    size_t at = NOT_FOUND;
    if (part.kind == KIND_STRING)
        at = call->variant == LEFT ? string_find(call->run, part, 0, wanted)
                                   : string_find_last(call->run, part, wanted);
    if (at == NOT_FOUND)
        return value_integer(-1);
    struct value before = string_part(call->self, 0, part.text - call->self.text + at);
    return value_integer((int64_t)value_length(call->run, before));
}

static struct value method_index(const struct jinja_call *call)
{
    struct value index = method_find(call);
    if (index.integer < 0)
        run_fail(call->run, "'%.*s' is not in the string", SPELLED(call->argument[0]));
    return index;
}

static struct value method_count(const struct jinja_call *call)
{
    struct value part = searched_part(call), wanted = string_argument(call, 0);
    if (part.kind != KIND_STRING)
        return value_integer(0);
    if (wanted.size == 0)
        return value_integer((int64_t)value_length(call->run, part) + 1);
    return value_integer((int64_t)string_split(call->run, part, wanted, -1, LEFT).size - 1);
}

static struct value method_partition(const struct jinja_call *call)
{
    struct value separator = string_argument(call, 0), empty = value_text("");
    struct value sides = string_split(call->run, call->self, separator, 1, call->variant);
    separator.safe = empty.safe = call->self.safe;
    bool found = sides.size == 2;
    struct value parts = value_empty(KIND_TUPLE);
    value_push(call->run, &parts, found || call->variant == LEFT ? sides.items[0] : empty);
    value_push(call->run, &parts, found ? separator : empty);
    value_push(call->run, &parts, found || call->variant == RIGHT ? sides.items[found] : empty);
    return parts;
}

static struct value method_join(const struct jinja_call *call)
{
    struct render_state *run = call->run;
    struct value items = value_sequence(run, call->argument[0]), text = value_text("");
    run_spend(run, items.size);
    for (size_t i = 0; i < items.size; i++) {
        struct value item = value_item(items, i);
        if (i > 0)
            value_append(run, &text, call->self);
        value_append(run, &text,
                     call->self.safe ? string_escape(run, value_str(run, item)) : value_as_string(run, item));
    }
    text.safe = call->self.safe;
    return text;
}

static struct value method_format(const struct jinja_call *call)
{
    return value_format_braces(call->run, call->self, call->positional, call->named);
}

static const struct builtin string_methods[] = {
    {"capitalize", "", method_recase, CASE_CAPITALIZE},
    {"count", "sub ?start ?end", method_count, 0},
    {"endswith", "suffix ?start ?end", method_has_affix, RIGHT},
    {"find", "sub ?start ?end", method_find, LEFT},
    {"format", NULL, method_format, 0},
    {"index", "sub ?start ?end", method_index, LEFT},
    {"isalnum", "", method_consists_of, ALPHANUMERIC},
    {"isalpha", "", method_consists_of, LETTERS},
    {"isdigit", "", method_consists_of, DIGITS},
    {"islower", "", method_has_case, CASE_LOWER},
    {"isspace", "", method_consists_of, SPACES},
    {"isupper", "", method_has_case, CASE_UPPER},
    {"join", "iterable", method_join, 0},
    {"lower", "", method_recase, CASE_LOWER},
    {"lstrip", "?chars", method_strip, LEFT},
    {"partition", "sep", method_partition, LEFT},
    {"removeprefix", "prefix", method_remove_affix, LEFT},
    {"removesuffix", "suffix", method_remove_affix, RIGHT},
    {"replace", "old new ?count", method_replace, 0},
    {"rfind", "sub ?start ?end", method_find, RIGHT},
    {"rindex", "sub ?start ?end", method_index, RIGHT},
    {"rpartition", "sep", method_partition, RIGHT},
    {"rsplit", "?sep ?maxsplit", method_split, RIGHT},
    {"rstrip", "?chars", method_strip, RIGHT},
    {"split", "?sep ?maxsplit", method_split, LEFT},
    {"splitlines", "?keepends", method_splitlines, 0},
    {"startswith", "prefix ?start ?end", method_has_affix, LEFT},
    {"strip", "?chars", method_strip, BOTH},
    {"title", "", method_recase, CASE_TITLE},
    {"upper", "", method_recase, CASE_UPPER},
    /* Named, so that a template finds them defined, and is told why it cannot call them. */
    {.name = "casefold"},
    {.name = "center"},
    {.name = "encode"},
    {.name = "expandtabs"},
    {.name = "format_map"},
    {.name = "isascii"},
    {.name = "isdecimal"},
    {.name = "isidentifier"},
    {.name = "isnumeric"},
    {.name = "isprintable"},
    {.name = "istitle"},
    {.name = "ljust"},
    {.name = "maketrans"},
    {.name = "rjust"},
    {.name = "swapcase"},
    {.name = "translate"},
    {.name = "zfill"},
};

static struct value method_count_items(const struct jinja_call *call)
{
    int64_t count = 0;
    for (size_t i = 0; i < call->self.size; i++)
        count += value_equal(call->run, value_item(call->self, i), call->argument[0]);
    return value_integer(count);
}

static struct value method_index_item(const struct jinja_call *call)
{
    for (size_t i = 0; i < call->self.size; i++)
        if (value_equal(call->run, value_item(call->self, i), call->argument[0]))
            return value_integer((int64_t)i);
    run_fail(call->run, "'index' did not find its value in %s", value_kind_name(call->self));
}

/* A view, or a copy: that can share the items, since nothing may change either. */
static struct value method_view(const struct jinja_call *call)
{
    struct value view = call->self;
    view.kind = call->variant;
    return view;
}

static struct value method_get(const struct jinja_call *call)
{
    value_require_key(call->run, call->argument[0]);
    const struct value *value = dict_find(call->run, call->self, call->argument[0]);
    return value ? *value : call->argument[1];
}

static struct value method_cycle(const struct jinja_call *call)
{
    if (call->positional.size == 0)
        run_fail(call->run, "'cycle' needs at least one argument");
    return call->positional.items[call->self.loop->loop.index % call->positional.size];
}

static struct value method_changed(const struct jinja_call *call)
{
    struct value *last = &call->self.loop->loop.changed, now = value_list(call->run, call->positional);
    bool changed = !value_equal(call->run, *last, now);
    *last = now;
    return value_boolean(changed);
}

const struct builtin *builtin_method(struct value owner, struct value name)
{
    static const struct builtin list_methods[] = {
        {"count", "value", method_count_items, 0},
        {"index", "value", method_index_item, 0},
        {"copy", "", method_view, KIND_LIST}, /* last, because tuples and ranges lack it */
    };
    static const struct builtin dict_methods[] = {
        {"copy", "", method_view, KIND_DICT},     {"get", "key ?default", method_get, 0},
        {"items", "", method_view, KIND_ITEMS},   {"keys", "", method_view, KIND_KEYS},
        {"values", "", method_view, KIND_VALUES}, {.name = "fromkeys"},
    };
    static const struct builtin loop_methods[] = {
        {"changed", NULL, method_changed, 0},
        {"cycle", NULL, method_cycle, 0},
    };
    if (owner.kind == KIND_STRING)
        return builtin_find(string_methods, COUNT_OF(string_methods), name);
    if (value_between(owner, KIND_LIST, KIND_RANGE))
        return builtin_find(list_methods, COUNT_OF(list_methods) - (owner.kind != KIND_LIST), name);
    if (owner.kind == KIND_DICT)
        return builtin_find(dict_methods, COUNT_OF(dict_methods), name);
    return owner.kind == KIND_LOOP ? builtin_find(loop_methods, COUNT_OF(loop_methods), name) : NULL;
}

bool builtin_mutates(struct value owner, struct value name)
{
    static const char *const of_lists[] = {"append", "clear",   "extend", "insert", "pop",
                                           "remove", "reverse", "sort",   NULL};
    static const char *const of_dicts[] = {"clear", "pop", "popitem", "setdefault", "update", NULL};
    if (owner.kind != KIND_LIST && owner.kind != KIND_DICT)
        return false;
    const char *const *word = owner.kind == KIND_LIST ? of_lists : of_dicts;
    while (*word && !value_spells(name, *word))
        word++;
    return *word;
}
