/* The for statement and its `loop` variable. */
#include "text/jinja/evaluate.h"

/* Whether the loop has an item at `index`. The condition is tried as late as can be, as in Jinja,
 * because it may read a namespace that the body changes. */
static bool reaches(struct render_state *run, struct jinja_scope *scope, size_t index)
{
    struct loop *loop = &scope->loop;
    while (loop->kept.size <= index && loop->tried < loop->items.size) {
        struct value item = value_item(loop->items, loop->tried++);
        struct jinja_scope *trial = scope_open(run, scope->parent);
        scope_assign(run, trial, loop->node->left, item);
        if (value_truth(node_evaluate(run, trial, loop->node->condition)))
            value_push(run, &loop->kept, item);
        scope_close(run, trial);
    }
    return index < loop->kept.size;
}

enum flow loop_execute(struct render_state *run, struct jinja_scope *outer, const struct node *node,
                       struct value *text)
{
    struct value items = value_sequence(run, node_evaluate(run, outer, node->right));
    struct jinja_scope *scope = scope_open(run, outer);
    scope->loop = (struct loop){.node = node, .items = items, .kept = value_empty(KIND_LIST)};
    if (!node->condition) {
        scope->loop.kept = items;
        scope->loop.tried = items.size;
    }
    bool completed = false; /* Jinja runs `else` unless some pass reached the end of the body */
    enum flow flow = FLOW_ON;
    for (size_t i = 0; flow != FLOW_BREAK && reaches(run, scope, i); i++) {
        scope->loop.index = i;
        value_clear(&scope->variables);
        dict_set(run, &scope->variables, value_text("loop"),
                 (struct value){.kind = KIND_LOOP, .loop = scope});
        scope_assign(run, scope, node->left, value_item(scope->loop.kept, i));
        flow = node_execute(run, scope, node->body, text);
        completed |= flow == FLOW_ON;
    }
    scope_close(run, scope);
    return completed ? FLOW_ON : node_execute_block(run, outer, node->list, text);
}

static int64_t length(struct render_state *run, struct jinja_scope *scope)
{
    reaches(run, scope, SIZE_MAX);
    return (int64_t)scope->loop.kept.size;
}

struct value loop_attribute(struct render_state *run, struct jinja_scope *scope, struct value name)
{
    int64_t index = (int64_t)scope->loop.index;
    if (value_spells(name, "index0"))
        return value_integer(index);
    if (value_spells(name, "index"))
        return value_integer(index + 1);
    if (value_spells(name, "first"))
        return value_boolean(index == 0);
    if (value_spells(name, "last"))
        return value_boolean(!reaches(run, scope, index + 1));
    if (value_spells(name, "length"))
        return value_integer(length(run, scope));
    if (value_spells(name, "revindex"))
        return value_integer(length(run, scope) - index);
    if (value_spells(name, "revindex0"))
        return value_integer(length(run, scope) - index - 1);
    if (value_spells(name, "previtem") && index > 0)
        return value_item(scope->loop.kept, index - 1);
    if (value_spells(name, "nextitem") && reaches(run, scope, index + 1))
        return value_item(scope->loop.kept, index + 1);
    if (value_spells(name, "depth") || value_spells(name, "depth0"))
        return value_integer(value_spells(name, "depth"));
    return value_undefined(name);
}
