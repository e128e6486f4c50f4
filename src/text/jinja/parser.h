/* What the parsers of statements and of expressions share. */
#pragma once

#include "text/jinja/lexer.h"
#include "text/jinja/tree.h"

struct parser {
    struct render_state *run;
    struct lexer token;
    int extras;   /* that the macro being read has named */
    bool in_loop; /* so that break and continue are allowed */
};

/* `word` is a name or a sign. */
bool parser_sees(const struct parser *parser, const char *word);
bool parser_accept(struct parser *parser, const char *word);
void parser_expect(struct parser *parser, const char *word);
_Noreturn void parser_unexpected(struct parser *parser, const char *wanted);

struct node *parser_node(struct parser *parser, enum node_kind kind, struct node *left);
struct node *parser_named_node(struct parser *parser, enum node_kind kind,
                               struct node *left); /* reads a name */

/* Whether another item follows in a list that `closer` ends. Reads the comma, or the closer. */
bool parser_continues(struct parser *parser, bool first, const char *closer);

struct node *parser_expression(struct parser *parser);

/* One expression, or a tuple of several with no brackets. The `if` of a loop or a branch is not part
 * of it unless `conditional`. */
struct node *parser_tuple(struct parser *parser, bool conditional);

struct node *parser_filter(struct parser *parser, struct node *operand); /* after the bar */
