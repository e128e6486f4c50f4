#include "text/jinja/builtin.h"

const struct builtin *builtin_find(const struct builtin *table, size_t count, struct value name)
{
    for (size_t i = 0; name.size && i < count; i++)
        if (table[i].name[0] == name.text[0] && value_spells(name, table[i].name))
            return &table[i];
    return NULL;
}

void builtin_refuse(struct render_state *run, const char *sort, struct value name)
{
    run_fail(run, "the %s '%.*s' is not supported", sort, SPELLED(name));
}

static void bind_arguments(struct jinja_call *call, const struct builtin *builtin)
{
    size_t count = 0, named = 0;
    for (const char *word = builtin->parameters; *word; count++) {
        bool optional = *word == '?';
        struct value name = value_string(word + optional, strcspn(word + optional, " "));
        word = name.text + name.size + (name.text[name.size] == ' ');
        bool by_position = count < call->positional.size;
        const struct value *given =
            by_position ? &call->positional.items[count] : dict_find(call->run, call->named, name);
        if (!given && !optional)
            run_fail(call->run, "'%s' needs the argument '%.*s'", builtin->name, SPELLED(name));
        named += given && !by_position;
        call->given[count] = given;
        call->argument[count] = given ? *given : value_empty(KIND_NONE);
    }
    if (call->positional.size > count || call->named.size > named)
        run_fail(call->run, "'%s' is given an argument that it does not take", builtin->name);
}

struct value builtin_call(struct render_state *run, const struct builtin *builtin, const struct value *self,
                          struct value positional, struct value named)
{
    if (!builtin->apply)
        builtin_refuse(run, self ? "method" : "function", value_text(builtin->name));
    struct jinja_call call = {
        .run = run, .variant = builtin->variant, .positional = positional, .named = named};
    if (self)
        call.self = *self;
    for (size_t i = 0; i < MOST_PARAMETERS; i++)
        call.argument[i].kind = KIND_NONE;
    if (builtin->parameters)
        bind_arguments(&call, builtin);
    run_enter(run);
    struct value result = builtin->apply(&call);
    run_leave(run);
    return result;
}
