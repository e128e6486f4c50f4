#include "text/jinja/value.h"

#include "text/jinja/compare.h"
#include "text/jinja/unicode.h"

/* The unused end of an allocation. Only a value that ends exactly at `next` may grow into it. */
struct spare {
    char *next, *end;
};

const char *value_kind_name(struct value value)
{
    static const char *const names[] = {"an undefined value",
                                        "none",
                                        "a boolean",
                                        "an integer",
                                        "a float",
                                        "a string",
                                        "a list",
                                        "a tuple",
                                        "a range",
                                        "a dict",
                                        "a dict's keys",
                                        "a dict's values",
                                        "a dict's items",
                                        "a generator",
                                        "a namespace",
                                        "a loop",
                                        "a macro",
                                        "a function"};
    return names[value.kind];
}

void value_refuse(struct render_state *run, const char *action, struct value value)
{
    if (value.kind == KIND_UNDEFINED && value.size)
        run_fail(run, "'%.*s' is undefined", SPELLED(value));
    run_fail(run, "cannot %s %s", action, value_kind_name(value));
}

bool value_truth(struct value value)
{
    if (value_is_number(value))
        return value.kind == KIND_FLOAT ? value.real != 0 : value.integer != 0;
    return value_between(value, KIND_STRING, KIND_ITEMS) ? value.size > 0 : value.kind > KIND_NONE;
}

int64_t value_as_integer(struct render_state *run, struct value value)
{
    if (!value_is_whole(value))
        value_refuse(run, "take an integer from", value);
    return value.integer;
}

double value_as_float(struct render_state *run, struct value value)
{
    if (!value_is_number(value))
        value_refuse(run, "take a number from", value);
    return value.kind == KIND_FLOAT ? value.real : (double)value.integer;
}

struct value value_as_string(struct render_state *run, struct value value)
{
    if (value.kind != KIND_STRING)
        value_refuse(run, "take a string from", value);
    return value;
}

struct value *value_box(struct render_state *run, struct value value)
{
    struct value *box = run_allocate(run, 1, sizeof *box);
    *box = value;
    return box;
}

static struct value container_from_json(struct render_state *run, const json_t *json)
{
    struct value result = value_empty(json_is_array(json) ? KIND_LIST : KIND_DICT);
    struct value *next = value_extend(run, &result, json_array_size(json) + json_object_size(json));
    run_enter(run);
    for (size_t i = 0; i < json_array_size(json); i++)
        *next++ = value_from_json(run, json_array_get(json, i));
    for (json_entry *entry = json_first(json); entry; entry = json_next(entry)) {
        *next++ = value_text(json_key(entry));
        *next++ = value_from_json(run, json_value(entry));
    }
    run_leave(run);
    return result;
}

struct value value_from_json(struct render_state *run, const json_t *json)
{
    switch (json_typeof(json)) {
    case JSON_OBJECT:
    case JSON_ARRAY:
        return container_from_json(run, json);
    case JSON_STRING:
        return value_string(json_string_value(json), json_string_length(json));
    case JSON_INTEGER:
        return value_integer(json_integer_value(json));
    case JSON_REAL:
        return (struct value){KIND_FLOAT, .real = json_number_value(json), .digits = json_big_integer(json)};
    case JSON_NULL:
        return value_empty(KIND_NONE);
    default:
        return value_boolean(json_is_true(json));
    }
}

static size_t unit_size(struct value value)
{
    return value.kind == KIND_STRING ? 1 : sizeof value * (value.kind == KIND_DICT ? 2 : 1);
}

void *value_extend(struct render_state *run, struct value *value, size_t count)
{
    size_t unit = unit_size(*value), used = value->size * unit;
    size_t added = smaller(count, JINJA_MEMORY_LIMIT) * unit;
    struct spare *spare = value->spare;
    if (!spare || spare->next != value->text + used || added > (size_t)(spare->end - spare->next)) {
        size_t capacity = larger(used + added, larger(2 * used, 32));
        spare = run_allocate(run, sizeof *spare + capacity, 1);
        char *data = (char *)(spare + 1);
        if (used)
            memcpy(data, value->text, used);
        *spare = (struct spare){data + used, data + capacity};
        value->text = data;
        value->spare = spare;
    }
    value->size += count;
    spare->next += added;
    return spare->next - added;
}

void value_append(struct render_state *run, struct value *value, struct value more)
{
    if (more.size)
        memcpy(value_extend(run, value, more.size), more.text, more.size * unit_size(more));
}

void value_push(struct render_state *run, struct value *list, struct value item)
{
    *(struct value *)value_extend(run, list, 1) = item;
}

void value_clear(struct value *value)
{
    if (value->spare)
        value->spare->next -= value->size * unit_size(*value);
    value->size = 0;
}

struct value value_sequence(struct render_state *run, struct value value)
{
    if (!value_is_iterable(value))
        value_refuse(run, "iterate over", value);
    if (value_between(value, KIND_LIST, KIND_ITEMS))
        return value;
    struct value list = value_empty(KIND_LIST);
    if (value.kind == KIND_GENERATOR) {
        list = *value.shared;
        value.shared->size = 0;
    }
    for (size_t at = 0; value.kind == KIND_STRING && at < value.size;) {
        size_t start = at;
        unicode_next(value, &at);
        value_push(run, &list, value_string(value.text + start, at - start));
    }
    return list;
}

struct value value_item(struct value sequence, size_t index)
{
    switch (sequence.kind) {
    case KIND_RANGE: /* unsigned, because the product may overflow where the sum does not */
        return value_integer((int64_t)((uint64_t)sequence.integer + index * (uint64_t)sequence.step));
    case KIND_DICT:
    case KIND_KEYS:
        return sequence.items[2 * index];
    case KIND_VALUES:
        return sequence.items[2 * index + 1];
    case KIND_ITEMS:
        return (struct value){.kind = KIND_TUPLE, .size = 2, .items = sequence.items + 2 * index};
    default:
        return sequence.items[index];
    }
}

struct value value_list(struct render_state *run, struct value iterable)
{
    struct value sequence = value_sequence(run, iterable), list = value_empty(KIND_LIST);
    if (sequence.kind == KIND_LIST)
        return sequence;
    struct value *items = value_extend(run, &list, sequence.size);
    for (size_t i = 0; i < sequence.size; i++)
        items[i] = value_item(sequence, i);
    return list;
}

struct value value_generator(struct render_state *run, struct value list)
{
    return (struct value){.kind = KIND_GENERATOR, .shared = value_box(run, list)};
}

size_t value_length(struct render_state *run, struct value value)
{
    if (value.kind == KIND_UNDEFINED)
        return 0;
    if (!value_between(value, KIND_STRING, KIND_ITEMS))
        value_refuse(run, "take the length of", value);
    if (value.kind != KIND_STRING)
        return value.size;
    run_scan(run, value.size);
    size_t length = 0;
    for (size_t i = 0; i < value.size; i++)
        length += !unicode_continues(value.text[i]);
    return length;
}

struct value *dict_find(struct render_state *run, struct value dict, struct value key)
{
    run_spend(run, dict.size / 16);
    for (size_t i = 0; i < dict.size; i++) {
        struct value *entry = dict.items + 2 * i;
        bool may_match = key.kind != KIND_STRING || entry->size == key.size; /* spares most calls */
        if (may_match && value_equal(run, *entry, key))
            return entry + 1;
    }
    return NULL;
}

void dict_set(struct render_state *run, struct value *dict, struct value key, struct value value)
{
    value_require_key(run, key);
    struct value *place = dict_find(run, *dict, key);
    if (!place) {
        place = value_extend(run, dict, 1);
        *place++ = key;
    }
    *place = value;
}
