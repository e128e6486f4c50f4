#include "text/jinja/compare.h"

#include "text/jinja/strings.h"

#define OUTCOME(a, b) ((a) < (b) ? LESS : (a) > (b) ? GREATER : (a) == (b) ? EQUAL : UNORDERED)

static enum relation order_numbers(struct render_state *run, struct value a, struct value b)
{
    if (value_is_whole(a) && value_is_whole(b))
        return OUTCOME(a.integer, b.integer);
    double x = value_as_float(run, a), y = value_as_float(run, b);
    if (x != y || a.kind == b.kind)
        return OUTCOME(x, y);
    /* The integer may have been rounded, but the float is now known to be whole. */
    if (x == 0x1p63)
        return a.kind == KIND_FLOAT ? GREATER : LESS;
    return a.kind == KIND_FLOAT ? OUTCOME((int64_t)x, b.integer) : OUTCOME(a.integer, (int64_t)y);
}

static bool items_equal(struct render_state *run, struct value a, struct value b)
{
    bool equal = a.size == b.size;
    run_enter(run);
    for (size_t i = 0; equal && i < a.size; i++) {
        if (a.kind <= KIND_RANGE) {
            equal = value_equal(run, value_item(a, i), value_item(b, i));
        } else {
            struct value *other = dict_find(run, b, a.items[2 * i]);
            equal = other && (a.kind == KIND_KEYS || value_equal(run, a.items[2 * i + 1], *other));
        }
    }
    run_leave(run);
    return equal;
}

bool value_equal(struct render_state *run, struct value a, struct value b)
{
    run_spend(run, 1);
    if (value_is_number(a) && value_is_number(b))
        return order_numbers(run, a, b) == EQUAL;
    if (a.kind != b.kind || a.kind == KIND_VALUES) /* two views of values are never equal */
        return false;
    if (a.kind == KIND_STRING) {
        run_spend(run, a.size == b.size ? a.size / 32 : 0);
        return a.size == b.size && memcmp(a.text, b.text, a.size) == 0;
    }
    if (value_between(a, KIND_LIST, KIND_ITEMS))
        return items_equal(run, a, b);
    return a.kind <= KIND_NONE || a.shared == b.shared;
}

static enum relation order(struct render_state *run, struct value a, struct value b)
{
    if (value_is_number(a) && value_is_number(b))
        return order_numbers(run, a, b);
    if (a.kind != b.kind || !value_between(a, KIND_STRING, KIND_TUPLE))
        run_fail(run, "cannot order %s and %s", value_kind_name(a), value_kind_name(b));
    size_t common = smaller(a.size, b.size);
    run_scan(run, common);
    int difference = a.kind == KIND_STRING ? memcmp(a.text, b.text, common) : 0;
    if (difference)
        return difference < 0 ? LESS : GREATER;
    for (size_t i = 0; a.kind != KIND_STRING && i < common; i++) {
        if (!value_equal(run, a.items[i], b.items[i])) {
            run_enter(run);
            enum relation outcome = order(run, a.items[i], b.items[i]);
            run_leave(run);
            return outcome;
        }
    }
    return OUTCOME(a.size, b.size);
}

bool value_related(struct render_state *run, struct value a, int relation, struct value b)
{
    if (relation == EQUAL || relation == UNEQUAL)
        return value_equal(run, a, b) == (relation == EQUAL);
    return order(run, a, b) & relation;
}

bool value_contains(struct render_state *run, struct value container, struct value item)
{
    if (container.kind == KIND_STRING)
        return string_find(run, container, 0, value_as_string(run, item)) != NOT_FOUND;
    if (container.kind == KIND_DICT || container.kind == KIND_KEYS) {
        value_require_key(run, item);
        return dict_find(run, container, item);
    }
    struct value sequence = value_sequence(run, container);
    for (size_t i = 0; i < sequence.size; i++)
        if (value_equal(run, value_item(sequence, i), item))
            return true;
    return false;
}

void value_require_key(struct render_state *run, struct value key)
{
    if (key.kind == KIND_LIST || key.kind == KIND_DICT || key.kind == KIND_KEYS || key.kind == KIND_ITEMS)
        value_refuse(run, "make a key of", key);
    for (size_t i = 0; key.kind == KIND_TUPLE && i < key.size; i++) {
        run_enter(run);
        value_require_key(run, key.items[i]);
        run_leave(run);
    }
}

struct value value_sorted(struct render_state *run, struct value sequence, struct value keys, bool reverse)
{
    size_t count = sequence.size;
    size_t *from = run_allocate(run, 2 * count, sizeof *from), *to = from + count;
    for (size_t i = 0; i < count; i++)
        from[i] = i;
    for (size_t width = 1; width < count; width *= 2) {
        for (size_t start = 0; start < count; start += 2 * width) {
            size_t middle = smaller(start + width, count), end = smaller(middle + width, count);
            for (size_t left = start, right = middle, i = start; i < end; i++) {
                bool take_right = left == middle;
                if (!take_right && right < end)
                    take_right = value_related(run, value_item(keys, from[right]), reverse ? GREATER : LESS,
                                               value_item(keys, from[left]));
                to[i] = from[take_right ? right++ : left++];
            }
        }
        size_t *merged = to;
        to = from;
        from = merged;
    }
    struct value sorted = value_empty(KIND_LIST);
    for (size_t i = 0; i < count; i++)
        value_push(run, &sorted, value_item(sequence, from[i]));
    return sorted;
}
