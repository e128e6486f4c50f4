/* The functions that every template can name. */
#include "text/jinja/builtin.h"

#include <time.h>

#include "text/jinja/operators.h"
#include "text/jinja/print.h"
#include "text/jinja/strings.h"

static struct value function_range(const struct jinja_call *call)
{
    struct render_state *run = call->run;
    int64_t first = value_as_integer(run, call->argument[0]);
    int64_t stop = call->given[1] ? value_as_integer(run, call->argument[1]) : first;
    int64_t step = call->given[2] ? value_as_integer(run, call->argument[2]) : 1;
    if (step == 0)
        run_fail(run, "a range's step cannot be zero");
    struct value range = value_range(call->given[1] ? first : 0, stop, step);
    if (range.size > JINJA_RANGE_LIMIT)
        run_fail(run, "a range is longer than the limit of %d", JINJA_RANGE_LIMIT);
    return range;
}

static struct value function_dict(const struct jinja_call *call)
{
    struct render_state *run = call->run;
    if (call->positional.size > 1)
        run_fail(run, "a dict is made from at most one argument without a name");
    struct value dict = value_empty(KIND_DICT),
                 pairs = call->positional.size ? call->positional.items[0] : dict;
    if (pairs.kind == KIND_UNDEFINED)
        value_refuse(run, "make a dict of", pairs);
    if (pairs.kind == KIND_DICT)
        pairs.kind = KIND_ITEMS;
    pairs = value_sequence(run, pairs);
    for (size_t i = 0; i < pairs.size; i++) {
        struct value pair = value_sequence(run, value_item(pairs, i));
        if (pair.size != 2)
            run_fail(run, "a dict is made from pairs, not from %zu values", pair.size);
        dict_set(run, &dict, value_item(pair, 0), value_item(pair, 1));
    }
    for (size_t i = 0; i < call->named.size; i++)
        dict_set(run, &dict, call->named.items[2 * i], call->named.items[2 * i + 1]);
    return dict;
}

static void check_member_name(struct render_state *run, struct value name)
{
    if (name.kind == KIND_STRING && name.size && name.text[0] == '_')
        run_fail(run, "a namespace's member cannot start with '_', as '%.*s' does", SPELLED(name));
}

void builtin_set_member(struct render_state *run, struct value namespace, struct value name,
                        struct value value)
{
    check_member_name(run, name);
    dict_set(run, namespace.shared, name, value);
}

static struct value function_namespace(const struct jinja_call *call)
{
    struct value members = function_dict(call);
    for (size_t i = 0; i < members.size; i++)
        check_member_name(call->run, value_item(members, i));
    return (struct value){.kind = KIND_NAMESPACE, .shared = value_box(call->run, members)};
}

static struct value function_raise_exception(const struct jinja_call *call)
{
    struct value message = value_str(call->run, call->argument[0]);
    run_fail(call->run, "%.*s", SPELLED(message));
}

/* Python's time has no zone, and has microseconds. The C library knows the other directives. */
static struct value function_strftime_now(const struct jinja_call *call)
{
    struct render_state *run = call->run;
    struct timespec now;
    struct tm local;
    clock_gettime(CLOCK_REALTIME, &now);
    tzset();
    if (!localtime_r(&now.tv_sec, &local))
        run_fail(run, "cannot read the local time");
    struct value text = value_text("");
    for (const char *at = string_terminated(run, value_as_string(run, call->argument[0])); *at;) {
        size_t size = *at == '%' ? 1 + strspn(at + 1, "-_^#EO0123456789") : strcspn(at, "%");
        size += *at == '%' && at[size] && !(at[size] & 0x80);
        struct value piece = value_string(at, size);
        char written[128];
        run_spend(run, 100);
        if (*at != '%')
            value_append(run, &text, piece);
        else if (value_spells(piece, "%f"))
            string_print(run, &text, "%06ld", now.tv_nsec / 1000);
        else if (!value_spells(piece, "%z") && !value_spells(piece, "%Z"))
            value_append(run, &text,
                         value_string(written, strftime(written, sizeof written,
                                                        string_terminated(run, piece), &local)));
        at += size;
    }
    return text;
}

const struct builtin *builtin_function(struct value name)
{
    static const struct builtin functions[] = {
        {"dict", NULL, function_dict, 0},
        {"namespace", NULL, function_namespace, 0},
        {"raise_exception", "message", function_raise_exception, 0},
        {"range", "start ?stop ?step", function_range, 0},
        {"strftime_now", "format", function_strftime_now, 0},
        {.name = "cycler"},
        {.name = "joiner"},
        {.name = "lipsum"},
    };
    return builtin_find(functions, COUNT_OF(functions), name);
}
