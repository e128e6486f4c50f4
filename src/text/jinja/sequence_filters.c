/* Filters of lists, dicts and whatever else can be iterated. Where Jinja gives a generator, so do these,
 * because templates can tell: one is always true, has no length and is used up. */
#include "text/jinja/builtin.h"

#include "text/jinja/compare.h"
#include "text/jinja/number.h"
#include "text/jinja/operators.h"
#include "text/jinja/print.h"
#include "text/jinja/strings.h"
#include "text/jinja/unicode.h"

/* The items that the filter applies to, paid for. */
static struct value items_of(const struct jinja_call *call)
{
    struct value items = value_sequence(call->run, call->self);
    run_spend(call->run, items.size);
    return items;
}

/* Follows a path such as "function.name" or "0", or none. `fallback`, unless none, replaces a step that
 * is undefined. */
static struct value follow(struct render_state *run, struct value item, struct value path,
                           struct value fallback)
{
    for (bool more = path.kind != KIND_NONE; more;) {
        struct value key = path;
        size_t dot = path.kind == KIND_STRING ? string_find(run, path, 0, value_text(".")) : NOT_FOUND;
        if ((more = dot != NOT_FOUND)) {
            key = string_part(path, 0, dot);
            path = string_part(path, dot + 1, path.size);
        }
        bool numeric = key.kind == KIND_STRING && key.size && key.text[0] >= '0' && key.text[0] <= '9';
        struct value index = numeric ? number_read_integer(run, key, 10) : key;
        item = value_subscript(run, item, index.kind == KIND_INTEGER ? index : key);
        item = item.kind == KIND_UNDEFINED && fallback.kind != KIND_NONE ? fallback : item;
    }
    return item;
}

static struct value pick(struct render_state *run, struct value item, struct value path)
{
    return follow(run, item, path, value_empty(KIND_NONE));
}

/* What an item is compared by. */
static struct value key_of(struct render_state *run, struct value item, struct value path,
                           struct value case_sensitive)
{
    item = pick(run, item, path);
    return item.kind == KIND_STRING && !value_truth(case_sensitive) ? unicode_recase(run, item, CASE_LOWER)
                                                                    : item;
}

static struct value filter_length(const struct jinja_call *call)
{
    return value_integer((int64_t)value_length(call->run, call->self));
}

static struct value filter_list(const struct jinja_call *call)
{
    return value_list(call->run, call->self);
}

static struct value filter_first(const struct jinja_call *call)
{
    struct value items = value_sequence(call->run, call->self);
    if (items.size == 0)
        return value_empty(KIND_UNDEFINED);
    if (call->self.kind == KIND_GENERATOR) /* it keeps the others */
        *call->self.shared =
            (struct value){.kind = KIND_LIST, .size = items.size - 1, .items = items.items + 1};
    return value_item(items, 0);
}

static struct value filter_last(const struct jinja_call *call)
{
    if (call->self.kind == KIND_GENERATOR)
        value_refuse(call->run, "take the last item of", call->self);
    struct value items = call->self.kind == KIND_STRING ? call->self : value_sequence(call->run, call->self);
    if (items.kind == KIND_STRING || items.size == 0)
        return value_subscript(call->run, items, value_integer(-1));
    return value_item(items, items.size - 1);
}

static struct value filter_reverse(const struct jinja_call *call)
{
    struct value backward[] = {value_empty(KIND_NONE), value_empty(KIND_NONE), value_integer(-1)};
    if (call->self.kind == KIND_STRING)
        return value_slice(call->run, call->self, backward);
    struct value list = value_slice(call->run, filter_list(call), backward);
    return call->self.kind == KIND_GENERATOR ? list : value_generator(call->run, list);
}

static struct value filter_join(const struct jinja_call *call)
{
    struct render_state *run = call->run;
    struct value items = items_of(call), text = value_text("");
    struct value separator = call->given[0] ? value_str(run, call->argument[0]) : text;
    for (size_t i = 0; i < items.size; i++) {
        if (i > 0)
            value_append(run, &text, separator);
        value_append(run, &text, value_str(run, pick(run, value_item(items, i), call->argument[1])));
    }
    return text;
}

static struct value filter_sum(const struct jinja_call *call)
{
    struct value items = items_of(call), sum = call->given[1] ? call->argument[1] : value_integer(0);
    for (size_t i = 0; i < items.size; i++)
        sum = value_operate(call->run, sum, ADD, pick(call->run, value_item(items, i), call->argument[0]));
    return sum;
}

static struct value filter_extreme(const struct jinja_call *call)
{
    struct value items = items_of(call), best = value_empty(KIND_UNDEFINED), best_key = best;
    for (size_t i = 0; i < items.size; i++) {
        struct value key = key_of(call->run, value_item(items, i), call->argument[1], call->argument[0]);
        if (i == 0 || value_related(call->run, key, call->variant, best_key)) {
            best = value_item(items, i);
            best_key = key;
        }
    }
    return best;
}

static struct value filter_unique(const struct jinja_call *call)
{
    struct value items = items_of(call), seen = value_empty(KIND_DICT), kept = value_empty(KIND_LIST);
    for (size_t i = 0; i < items.size; i++) {
        struct value item = value_item(items, i);
        dict_set(call->run, &seen, key_of(call->run, item, call->argument[1], call->argument[0]), item);
        if (seen.size > kept.size)
            value_push(call->run, &kept, item);
    }
    return value_generator(call->run, kept);
}

static struct value filter_sort(const struct jinja_call *call)
{
    struct render_state *run = call->run;
    struct value items = items_of(call), keys = value_empty(KIND_LIST), paths = keys;
    if (call->argument[2].kind == KIND_STRING)
        paths = string_split(run, call->argument[2], value_text(","), -1, LEFT);
    else
        value_push(run, &paths, call->argument[2]);
    for (size_t i = 0; i < items.size; i++) {
        struct value key = value_empty(KIND_LIST);
        for (size_t p = 0; p < paths.size; p++)
            value_push(run, &key, key_of(run, value_item(items, i), paths.items[p], call->argument[1]));
        value_push(run, &keys, key);
    }
    return value_sorted(run, items, keys, value_truth(call->argument[0]));
}

static struct value pairs_of(const struct jinja_call *call)
{
    struct value pairs = call->self;
    if (pairs.kind != KIND_DICT)
        value_refuse(call->run, "take the items of", pairs);
    pairs.kind = KIND_ITEMS;
    return pairs;
}

static struct value filter_items(const struct jinja_call *call)
{
    return value_generator(
        call->run, value_list(call->run, call->self.kind == KIND_UNDEFINED ? call->self : pairs_of(call)));
}

static struct value filter_dictsort(const struct jinja_call *call)
{
    struct render_state *run = call->run;
    struct value pairs = pairs_of(call), keys = value_empty(KIND_LIST);
    struct value by = call->given[1] ? value_as_string(run, call->argument[1]) : value_text("key");
    if (!value_spells(by, "key") && !value_spells(by, "value"))
        run_fail(run, "'dictsort' sorts by 'key' or by 'value', not by '%.*s'", SPELLED(by));
    struct value side = value_integer(value_spells(by, "value"));
    for (size_t i = 0; i < pairs.size; i++)
        value_push(run, &keys, key_of(run, value_item(pairs, i), side, call->argument[0]));
    return value_sorted(run, pairs, keys, value_truth(call->argument[2]));
}

/* Applies the filter or test that argument number `index` names, with the arguments after it. */
static struct value apply_named(const struct jinja_call *call, bool test, size_t index, struct value item)
{
    struct value name = value_as_string(call->run, call->positional.items[index]), rest = call->positional;
    const struct builtin *builtin = test ? builtin_test(name) : builtin_filter(name);
    if (!builtin)
        builtin_refuse(call->run, test ? "test" : "filter", name);
    rest.items += index + 1;
    rest.size -= index + 1;
    run_enter(call->run); /* map can apply map */
    item = builtin_call(call->run, builtin, &item, rest, call->named);
    run_leave(call->run);
    return item;
}

static struct value filter_map(const struct jinja_call *call)
{
    struct render_state *run = call->run;
    struct value results = value_empty(KIND_LIST), items = value_truth(call->self) ? items_of(call) : results;
    const struct value *path = dict_find(run, call->named, value_text("attribute"));
    const struct value *fallback = dict_find(run, call->named, value_text("default"));
    for (size_t i = 0; i < items.size; i++) {
        struct value item = value_item(items, i);
        if (call->positional.size)
            item = apply_named(call, false, 0, item);
        else if (path && call->named.size == (fallback ? 2 : 1))
            item = follow(run, item, *path, fallback ? *fallback : value_empty(KIND_NONE));
        else
            run_fail(run, "'map' takes a filter's name, or 'attribute' and 'default'");
        value_push(run, &results, item);
    }
    return value_generator(run, results);
}

enum { REJECT = 1, BY_ATTRIBUTE = 2 };

static struct value filter_select(const struct jinja_call *call)
{
    struct render_state *run = call->run;
    struct value kept = value_empty(KIND_LIST), items = value_truth(call->self) ? items_of(call) : kept;
    size_t test_index = call->variant & BY_ATTRIBUTE ? 1 : 0;
    if (items.size && call->positional.size < test_index)
        run_fail(run, "'selectattr' and 'rejectattr' need an attribute's name");
    for (size_t i = 0; i < items.size; i++) {
        struct value item = value_item(items, i);
        struct value verdict = test_index ? pick(run, item, call->positional.items[0]) : item;
        if (call->positional.size > test_index)
            verdict = apply_named(call, true, test_index, verdict);
        if (value_truth(verdict) != (call->variant & REJECT))
            value_push(run, &kept, item);
    }
    return value_generator(run, kept);
}

const struct builtin *builtin_sequence_filter(struct value name)
{
    static const struct builtin filters[] = {
        {"count", "", filter_length, 0},
        {"dictsort", "?case_sensitive ?by ?reverse", filter_dictsort, 0},
        {"first", "", filter_first, 0},
        {"items", "", filter_items, 0},
        {"join", "?d ?attribute", filter_join, 0},
        {"last", "", filter_last, 0},
        {"length", "", filter_length, 0},
        {"list", "", filter_list, 0},
        {"map", NULL, filter_map, 0},
        {"max", "?case_sensitive ?attribute", filter_extreme, GREATER},
        {"min", "?case_sensitive ?attribute", filter_extreme, LESS},
        {"reject", NULL, filter_select, REJECT},
        {"rejectattr", NULL, filter_select, REJECT | BY_ATTRIBUTE},
        {"reverse", "", filter_reverse, 0},
        {"select", NULL, filter_select, 0},
        {"selectattr", NULL, filter_select, BY_ATTRIBUTE},
        {"sort", "?reverse ?case_sensitive ?attribute", filter_sort, 0},
        {"sum", "?attribute ?start", filter_sum, 0},
        {"unique", "?case_sensitive ?attribute", filter_unique, 0},
    };
    return builtin_find(filters, COUNT_OF(filters), name);
}
