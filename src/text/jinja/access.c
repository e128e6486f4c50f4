#include "text/jinja/operators.h"

#include "text/jinja/builtin.h"
#include "text/jinja/evaluate.h"
#include "text/jinja/number.h"
#include "text/jinja/strings.h"
#include "text/jinja/unicode.h"

static struct value find_member(struct render_state *run, struct value owner, struct value name,
                                bool method_first)
{
    if (owner.kind == KIND_UNDEFINED)
        value_refuse(run, "look into", owner);
    const struct value *item = NULL;
    if (owner.kind == KIND_DICT || owner.kind == KIND_NAMESPACE)
        item = dict_find(run, owner.kind == KIND_DICT ? owner : *owner.shared, name);
    if (item && !method_first)
        return *item;
    if (name.kind != KIND_STRING)
        return value_empty(KIND_UNDEFINED);
    const struct builtin *method = builtin_method(owner, name);
    if (method)
        return (struct value){.kind = KIND_BUILTIN, .builtin = method, .receiver = value_box(run, owner)};
    if (owner.kind == KIND_LOOP)
        return loop_attribute(run, owner.loop, name);
    return item && !builtin_mutates(owner, name) ? *item : value_undefined(name);
}

struct value value_attribute(struct render_state *run, struct value owner, struct value name)
{
    return find_member(run, owner, name, true);
}

struct value value_subscript(struct render_state *run, struct value owner, struct value key)
{
    if (!value_between(owner, KIND_STRING, KIND_RANGE) || !value_is_whole(key))
        return find_member(run, owner, key, false);
    int64_t index = key.integer + (key.integer < 0 ? (int64_t)value_length(run, owner) : 0);
    if (index < 0 || (uint64_t)index >= owner.size)
        return value_empty(KIND_UNDEFINED);
    if (owner.kind != KIND_STRING)
        return value_item(owner, index);
    size_t start = string_offset(run, owner, index), end = start;
    if (start == owner.size)
        return value_empty(KIND_UNDEFINED);
    unicode_next(owner, &end);
    return string_part(owner, start, end);
}

struct value value_range(int64_t start, int64_t stop, int64_t step)
{
    struct value range = {.kind = KIND_RANGE, .integer = start, .step = step};
    if (step > 0 && start < stop)
        range.size = ((uint64_t)stop - (uint64_t)start - 1) / (uint64_t)step + 1;
    else if (step < 0 && start > stop)
        range.size = ((uint64_t)start - (uint64_t)stop - 1) / -(uint64_t)step + 1;
    return range;
}

static int64_t slice_bound(struct render_state *run, struct value bound, int64_t length, bool backward,
                           bool is_start)
{
    int64_t lowest = backward ? -1 : 0, highest = length + lowest;
    if (bound.kind == KIND_NONE)
        return is_start == backward ? highest : lowest;
    int64_t index = value_as_integer(run, bound);
    index += index < 0 ? length : 0;
    return index < lowest ? lowest : index > highest ? highest : index;
}

struct value value_slice(struct render_state *run, struct value owner, const struct value bounds[3])
{
    if (!value_between(owner, KIND_STRING, KIND_RANGE))
        value_refuse(run, "slice", owner);
    int64_t length = (int64_t)value_length(run, owner);
    int64_t step = bounds[2].kind == KIND_NONE ? 1 : value_as_integer(run, bounds[2]);
    if (step == 0)
        run_fail(run, "a slice's step cannot be zero");
    int64_t start = slice_bound(run, bounds[0], length, step < 0, true);
    struct value indices = value_range(start, slice_bound(run, bounds[1], length, step < 0, false), step);
    struct value result = owner;
    result.size = indices.size;
    if (indices.size == 0)
        return result;
    if (owner.kind == KIND_RANGE) {
        result.integer = value_item(owner, start).integer;
        if (__builtin_mul_overflow(owner.step, step, &result.step))
            number_overflow(run);
    } else if (step == 1 && owner.kind == KIND_STRING) {
        result = string_part(owner, string_offset(run, owner, start), owner.size);
        result.size = string_offset(run, result, indices.size);
    } else if (step == 1) {
        result.items += start;
    } else {
        struct value sequence = value_sequence(run, owner);
        result.size = 0;
        for (size_t i = 0; i < indices.size; i++) {
            struct value item = value_item(sequence, value_item(indices, i).integer);
            (owner.kind == KIND_STRING ? value_append : value_push)(run, &result, item);
        }
    }
    return result;
}
