/* Runs statements and macros. */
#include "text/jinja/evaluate.h"

#include "text/jinja/builtin.h"
#include "text/jinja/print.h"

struct jinja_scope *scope_open(struct render_state *run, struct jinja_scope *parent)
{
    struct jinja_scope *scope = run->idle_scopes;
    if (scope)
        run->idle_scopes = scope->parent;
    else
        scope = run_allocate(run, 1, sizeof *scope);
    scope->parent = parent;
    scope->variables.kind = KIND_DICT;
    value_clear(&scope->variables);
    return scope;
}

/* Some templates loop over all messages for each message, so scopes must not pile up. */
void scope_close(struct render_state *run, struct jinja_scope *scope)
{
    if (!scope->held) {
        scope->parent = run->idle_scopes;
        run->idle_scopes = scope;
    }
}

void scope_assign(struct render_state *run, struct jinja_scope *scope, const struct node *target,
                  struct value value)
{
    run->line = target->line;
    if (target->kind == NODE_NAME) {
        dict_set(run, &scope->variables, target->value, value);
    } else if (target->kind == NODE_ATTRIBUTE) {
        struct value owner = node_evaluate(run, scope, target->left);
        if (owner.kind != KIND_NAMESPACE)
            value_refuse(run, "assign to a member of", owner);
        builtin_set_member(run, owner, target->value, value);
    } else {
        struct value items = value_sequence(run, value);
        size_t count = 0;
        for (const struct node *part = target->list; part; part = part->next, count++)
            if (count < items.size)
                scope_assign(run, scope, part, value_item(items, count));
        if (count != items.size)
            run_fail(run, "cannot unpack %zu values into %zu names", items.size, count);
    }
}

static void execute_output(struct render_state *run, struct jinja_scope *scope, const struct node *node,
                           struct value *text)
{
    struct value piece = value_str(run, node_evaluate(run, scope, node->right));
    if (text->size + piece.size > JINJA_OUTPUT_LIMIT)
        run_fail(run, "the template writes more than the limit of %d MiB", JINJA_OUTPUT_LIMIT >> 20);
    piece.safe = false;
    if (text->size == 0) /* many macros write one piece, which then needs no copy */
        *text = piece;
    else
        value_append(run, text, piece);
}

static enum flow execute_with(struct render_state *run, struct jinja_scope *outer, const struct node *node,
                              struct value *text)
{
    struct jinja_scope *scope = scope_open(run, outer);
    for (const struct node *set = node->list; set; set = set->next)
        scope_assign(run, scope, set->left, node_evaluate(run, outer, set->right));
    enum flow flow = node_execute(run, scope, node->body, text);
    scope_close(run, scope);
    return flow;
}

enum flow node_execute(struct render_state *run, struct jinja_scope *scope, const struct node *node,
                       struct value *text)
{
    enum flow flow = FLOW_ON;
    run_enter(run);
    for (; node && flow == FLOW_ON; node = node->next) {
        if (node->kind == NODE_OUTPUT) {
            execute_output(run, scope, node, text);
        } else if (node->kind == NODE_SET) {
            scope_assign(run, scope, node->left, node_evaluate(run, scope, node->right));
        } else if (node->kind == NODE_IF) {
            bool holds = value_truth(node_evaluate(run, scope, node->condition));
            flow = node_execute(run, scope, holds ? node->body : node->list, text);
        } else if (node->kind == NODE_FOR) {
            flow = loop_execute(run, scope, node, text);
        } else if (node->kind == NODE_WITH) {
            flow = execute_with(run, scope, node, text);
        } else {
            flow = node->kind == NODE_BREAK ? FLOW_BREAK : FLOW_CONTINUE;
        }
    }
    run_leave(run);
    return flow;
}

enum flow node_execute_block(struct render_state *run, struct jinja_scope *scope, const struct node *node,
                             struct value *text)
{
    struct jinja_scope *inner = scope_open(run, scope);
    enum flow flow = node_execute(run, inner, node, text);
    scope_close(run, inner);
    return flow;
}

/* Gives the arguments that no parameter took to `caller`, `varargs` and `kwargs`. */
static void bind_extras(struct render_state *run, struct jinja_scope *scope, const struct node *macro,
                        struct value positional, struct value named)
{
    size_t count = 0;
    for (const struct node *parameter = macro->list; parameter; parameter = parameter->next)
        count++;
    struct value varargs = value_empty(KIND_TUPLE), kwargs = value_empty(KIND_DICT);
    for (size_t i = count; i < positional.size; i++)
        value_push(run, &varargs, positional.items[i]);
    if (varargs.size && !(macro->variant & TAKES_VARARGS))
        run_fail(run, "'%.*s' takes at most %zu arguments", SPELLED(macro->value), count);
    for (size_t i = 0; i < named.size; i++) {
        struct value name = named.items[2 * i], value = named.items[2 * i + 1];
        const struct value *bound = dict_find(run, scope->variables, name);
        if (bound && (size_t)(bound - scope->variables.items) / 2 >= positional.size)
            continue;
        if (macro->variant & TAKES_CALLER && value_spells(name, "caller"))
            dict_set(run, &scope->variables, name, value);
        else if (macro->variant & TAKES_KWARGS)
            dict_set(run, &kwargs, name, value);
        else
            run_fail(run, "'%.*s' cannot take the argument '%.*s'", SPELLED(macro->value), SPELLED(name));
    }
    if (macro->variant & TAKES_VARARGS && !dict_find(run, scope->variables, value_text("varargs")))
        dict_set(run, &scope->variables, value_text("varargs"), varargs);
    if (macro->variant & TAKES_KWARGS && !dict_find(run, scope->variables, value_text("kwargs")))
        dict_set(run, &scope->variables, value_text("kwargs"), kwargs);
}

struct value macro_call(struct render_state *run, struct value macro, struct value positional,
                        struct value named)
{
    struct jinja_scope *scope = scope_open(run, macro.closure);
    size_t index = 0;
    for (const struct node *parameter = macro.macro->list; parameter; parameter = parameter->next, index++) {
        struct value name = parameter->value;
        const struct value *given =
            index < positional.size ? &positional.items[index] : dict_find(run, named, name);
        dict_set(run, &scope->variables, name, given ? *given : value_undefined(name));
    }
    bind_extras(run, scope, macro.macro, positional, named);
    index = 0; /* a default may name any other parameter, so defaults come last */
    for (const struct node *parameter = macro.macro->list; parameter; parameter = parameter->next, index++)
        if (parameter->left && index >= positional.size && !dict_find(run, named, parameter->value))
            dict_set(run, &scope->variables, parameter->value, node_evaluate(run, scope, parameter->left));
    struct value text = value_text("");
    node_execute(run, scope, macro.macro->body, &text);
    scope_close(run, scope);
    return text;
}
