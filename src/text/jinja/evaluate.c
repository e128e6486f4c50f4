/* Evaluates expressions. */
#include "text/jinja/evaluate.h"

#include "text/jinja/builtin.h"
#include "text/jinja/compare.h"
#include "text/jinja/operators.h"

static struct value look_up(struct render_state *run, const struct jinja_scope *scope, struct value name)
{
    for (; scope; scope = scope->parent) {
        const struct value *value = dict_find(run, scope->variables, name);
        if (value)
            return *value;
    }
    const struct builtin *function = builtin_function(name);
    return function ? (struct value){.kind = KIND_BUILTIN, .builtin = function} : value_undefined(name);
}

static void hold(struct jinja_scope *scope)
{
    for (; scope; scope = scope->parent)
        scope->held = true;
}

/* The left side of a dot. A loop that is only looked into need not be held. */
static struct value evaluate_owner(struct render_state *run, struct jinja_scope *scope,
                                   const struct node *attribute)
{
    const struct node *owner = attribute->left;
    struct value value =
        owner->kind == NODE_NAME ? look_up(run, scope, owner->value) : node_evaluate(run, scope, owner);
    run->line = attribute->line;
    return value;
}

static void push_argument(struct render_state *run, struct value value)
{
    if (run->argument_count == JINJA_ARGUMENT_LIMIT)
        run_fail(run, "calls hold more than the limit of %d arguments", JINJA_ARGUMENT_LIMIT);
    run->arguments[run->argument_count++] = value;
}

/* Calls `callee` with the arguments of `node`. They lie on a stack, so that a call takes no memory. */
static struct value call(struct render_state *run, struct jinja_scope *scope, const struct node *node,
                         struct value callee)
{
    size_t base = run->argument_count;
    struct value positional = {.kind = KIND_TUPLE, .items = run->arguments + base},
                 named = value_empty(KIND_DICT);
    for (const struct node *argument = node->list; argument; argument = argument->next) {
        bool keyword = argument->kind == NODE_KEYWORD;
        if (keyword)
            push_argument(run, argument->value);
        push_argument(run, node_evaluate(run, scope, keyword ? argument->left : argument));
        (keyword ? &named : &positional)->size++;
    }
    named.items = positional.items + positional.size;
    run->line = node->line;
    if (callee.kind != KIND_MACRO && callee.kind != KIND_BUILTIN)
        value_refuse(run, "call", callee);
    run_enter(run); /* a call takes much stack, so it is a level of its own */
    struct value result = callee.kind == KIND_MACRO
                              ? macro_call(run, callee, positional, named)
                              : builtin_call(run, callee.builtin, callee.receiver, positional, named);
    run_leave(run);
    run->argument_count = base;
    return result;
}

static struct value evaluate_call(struct render_state *run, struct jinja_scope *scope,
                                  const struct node *node)
{
    if (node->left->kind != NODE_ATTRIBUTE)
        return call(run, scope, node, node_evaluate(run, scope, node->left));
    struct value owner = evaluate_owner(run, scope, node->left), name = node->left->value;
    if (builtin_mutates(owner, name))
        run_fail(run, "'%.*s' would change %s, which the sandbox forbids", SPELLED(name),
                 value_kind_name(owner));
    struct value method = {.kind = KIND_BUILTIN, .builtin = builtin_method(owner, name), .receiver = &owner};
    return call(run, scope, node, method.builtin ? method : value_attribute(run, owner, name));
}

static struct value evaluate_filter_or_test(struct render_state *run, struct jinja_scope *scope,
                                            const struct node *node)
{
    if (!node->builtin)
        builtin_refuse(run, node->kind == NODE_FILTER ? "filter" : "test", node->value);
    struct value operand = node_evaluate(run, scope, node->left);
    return call(run, scope, node,
                (struct value){.kind = KIND_BUILTIN, .builtin = node->builtin, .receiver = &operand});
}

static struct value evaluate_name(struct render_state *run, struct jinja_scope *scope,
                                  const struct node *node)
{
    struct value value = look_up(run, scope, node->value);
    if (value.kind == KIND_LOOP)
        hold(value.loop);
    return value;
}

static struct value evaluate_literal(struct render_state *run, struct jinja_scope *scope,
                                     const struct node *node)
{
    (void)run, (void)scope;
    return node->value;
}

static struct value evaluate_sequence(struct render_state *run, struct jinja_scope *scope,
                                      const struct node *node)
{
    struct value sequence = value_empty(node->variant);
    for (const struct node *item = node->list; item; item = item->next)
        value_push(run, &sequence, node_evaluate(run, scope, item));
    return sequence;
}

static struct value evaluate_dict(struct render_state *run, struct jinja_scope *scope,
                                  const struct node *node)
{
    struct value dict = value_empty(KIND_DICT);
    for (const struct node *item = node->list; item; item = item->next->next) {
        struct value key = node_evaluate(run, scope, item);
        dict_set(run, &dict, key, node_evaluate(run, scope, item->next));
    }
    return dict;
}

static struct value evaluate_attribute(struct render_state *run, struct jinja_scope *scope,
                                       const struct node *node)
{
    return value_attribute(run, evaluate_owner(run, scope, node), node->value);
}

static struct value evaluate_slice(struct render_state *run, struct jinja_scope *scope,
                                   const struct node *node)
{
    struct value owner = node_evaluate(run, scope, node->left), bounds[3];
    const struct node *bound = node->list;
    for (size_t i = 0; i < COUNT_OF(bounds); i++, bound = bound->next)
        bounds[i] = node_evaluate(run, scope, bound);
    return value_slice(run, owner, bounds);
}

static struct value evaluate_unary(struct render_state *run, struct jinja_scope *scope,
                                   const struct node *node)
{
    struct value operand = node_evaluate(run, scope, node->left);
    return node->kind == NODE_NOT ? value_boolean(!value_truth(operand))
                                  : value_signed(run, operand, node->variant);
}

static struct value evaluate_binary(struct render_state *run, struct jinja_scope *scope,
                                    const struct node *node)
{
    struct value left = node_evaluate(run, scope, node->left), right = node_evaluate(run, scope, node->right);
    run->line = node->line;
    return node->kind == NODE_SUBSCRIPT ? value_subscript(run, left, right)
                                        : value_operate(run, left, node->variant, right);
}

static struct value evaluate_comparison(struct render_state *run, struct jinja_scope *scope,
                                        const struct node *node)
{
    struct value left = node_evaluate(run, scope, node->left);
    bool holds = true;
    for (const struct node *link = node->list; holds && link; link = link->next) {
        struct value right = node_evaluate(run, scope, link->right);
        holds = link->variant < IN ? value_related(run, left, link->variant, right)
                                   : value_contains(run, right, left) == (link->variant == IN);
        left = right;
    }
    return value_boolean(holds);
}

static struct value evaluate_logic(struct render_state *run, struct jinja_scope *scope,
                                   const struct node *node)
{
    struct value left = node_evaluate(run, scope, node->left);
    return value_truth(left) == (node->kind == NODE_OR) ? left : node_evaluate(run, scope, node->right);
}

static struct value evaluate_conditional(struct render_state *run, struct jinja_scope *scope,
                                         const struct node *node)
{
    const struct node *branch =
        value_truth(node_evaluate(run, scope, node->condition)) ? node->left : node->right;
    return branch ? node_evaluate(run, scope, branch) : value_empty(KIND_UNDEFINED);
}

static struct value evaluate_capture(struct render_state *run, struct jinja_scope *scope,
                                     const struct node *node)
{
    struct value text = value_text("");
    node_execute_block(run, scope, node->body, &text);
    return text;
}

static struct value evaluate_function(struct render_state *run, struct jinja_scope *scope,
                                      const struct node *node)
{
    (void)run;
    hold(scope);
    return (struct value){.kind = KIND_MACRO, .macro = node, .closure = scope};
}

struct value node_evaluate(struct render_state *run, struct jinja_scope *scope, const struct node *node)
{
    /* Unlike a switch, a table keeps the functions apart, and so each level of recursion small. */
    static struct value (*const evaluators[])(struct render_state *, struct jinja_scope *,
                                              const struct node *) = {
        [NODE_LITERAL] = evaluate_literal,
        [NODE_NAME] = evaluate_name,
        [NODE_SEQUENCE] = evaluate_sequence,
        [NODE_DICT] = evaluate_dict,
        [NODE_ATTRIBUTE] = evaluate_attribute,
        [NODE_SUBSCRIPT] = evaluate_binary,
        [NODE_SLICE] = evaluate_slice,
        [NODE_CALL] = evaluate_call,
        [NODE_FILTER] = evaluate_filter_or_test,
        [NODE_TEST] = evaluate_filter_or_test,
        [NODE_SIGN] = evaluate_unary,
        [NODE_OPERATION] = evaluate_binary,
        [NODE_COMPARISON] = evaluate_comparison,
        [NODE_NOT] = evaluate_unary,
        [NODE_AND] = evaluate_logic,
        [NODE_OR] = evaluate_logic,
        [NODE_CONDITIONAL] = evaluate_conditional,
        [NODE_CAPTURE] = evaluate_capture,
        [NODE_FUNCTION] = evaluate_function,
    };
    run->line = node->line;
    run_enter(run);
    struct value value = evaluators[node->kind](run, scope, node);
    run_leave(run);
    return value;
}
