/* Runs a parsed template. */
#pragma once

#include "text/jinja/tree.h"

struct loop {
    const struct node *node;
    struct value items; /* all of them; `tried` have been put to the loop's condition */
    struct value kept;  /* those that met it */
    size_t tried, index;
    struct value changed; /* the last arguments of loop.changed, or undefined */
};

/* The template, a loop, a macro and a block each have one. A branch has none. */
struct jinja_scope {
    struct jinja_scope *parent;
    struct value variables; /* a dict */
    struct loop loop;
    bool held; /* by a value, so it cannot be used again once closed */
};

enum flow { FLOW_ON, FLOW_BREAK, FLOW_CONTINUE };

struct jinja_scope *scope_open(struct render_state *run, struct jinja_scope *parent);
void scope_close(struct render_state *run, struct jinja_scope *scope);
void scope_assign(struct render_state *run, struct jinja_scope *scope, const struct node *target,
                  struct value value);

struct value node_evaluate(struct render_state *run, struct jinja_scope *scope, const struct node *node);

/* These run a chain of statements, and add to the string `text`. The second gives it a scope. */
enum flow node_execute(struct render_state *run, struct jinja_scope *scope, const struct node *node,
                       struct value *text);
enum flow node_execute_block(struct render_state *run, struct jinja_scope *scope, const struct node *node,
                             struct value *text);

enum flow loop_execute(struct render_state *run, struct jinja_scope *outer, const struct node *node,
                       struct value *text);
struct value loop_attribute(struct render_state *run, struct jinja_scope *scope, struct value name);

struct value macro_call(struct render_state *run, struct value macro, struct value positional,
                        struct value named);
