/* Parses expressions. The precedence is Jinja's, which is not Python's: a sign binds tighter than `**`,
 * and a filter tighter than any operator with two operands. */
#include "text/jinja/parser.h"

#include "text/jinja/builtin.h"
#include "text/jinja/compare.h"
#include "text/jinja/operators.h"

enum precedence_level {
    LEVEL_OR,
    LEVEL_AND,
    LEVEL_NOT,
    LEVEL_COMPARE,
    LEVEL_SUM,
    LEVEL_JOIN,
    LEVEL_PRODUCT,
    LEVEL_POWER
};

static const struct infix {
    const char *word;
    enum precedence_level level;
    enum node_kind kind;
    int variant;
} infixes[] = {
    {"or", LEVEL_OR, NODE_OR, 0},
    {"and", LEVEL_AND, NODE_AND, 0},
    {"==", LEVEL_COMPARE, NODE_RELATION, EQUAL},
    {"!=", LEVEL_COMPARE, NODE_RELATION, UNEQUAL},
    {"<", LEVEL_COMPARE, NODE_RELATION, LESS},
    {"<=", LEVEL_COMPARE, NODE_RELATION, LESS | EQUAL},
    {">", LEVEL_COMPARE, NODE_RELATION, GREATER},
    {">=", LEVEL_COMPARE, NODE_RELATION, GREATER | EQUAL},
    {"in", LEVEL_COMPARE, NODE_RELATION, IN},
    {"not", LEVEL_COMPARE, NODE_RELATION, NOT_IN},
    {"+", LEVEL_SUM, NODE_OPERATION, ADD},
    {"-", LEVEL_SUM, NODE_OPERATION, SUBTRACT},
    {"~", LEVEL_JOIN, NODE_OPERATION, CONCATENATE},
    {"*", LEVEL_PRODUCT, NODE_OPERATION, MULTIPLY},
    {"/", LEVEL_PRODUCT, NODE_OPERATION, DIVIDE},
    {"//", LEVEL_PRODUCT, NODE_OPERATION, FLOOR_DIVIDE},
    {"%", LEVEL_PRODUCT, NODE_OPERATION, REMAINDER},
    {"**", LEVEL_POWER, NODE_OPERATION, POWER},
};

static struct node *literal(struct parser *parser, struct value value)
{
    struct node *node = parser_node(parser, NODE_LITERAL, NULL);
    node->value = value;
    return node;
}

static struct node *parse_literal(struct parser *parser)
{
    struct node *node = literal(parser, parser->token.value);
    lexer_advance(&parser->token);
    while (node->value.kind == KIND_STRING && parser->token.kind == LEXEME_LITERAL &&
           parser->token.value.kind == KIND_STRING) {
        value_append(parser->run, &node->value, parser->token.value);
        lexer_advance(&parser->token);
    }
    node->value.spare = NULL; /* as in the lexer */
    return node;
}

static struct node *parse_name(struct parser *parser)
{
    if (parser_accept(parser, "true") || parser_accept(parser, "True"))
        return literal(parser, value_boolean(true));
    if (parser_accept(parser, "false") || parser_accept(parser, "False"))
        return literal(parser, value_boolean(false));
    if (parser_accept(parser, "none") || parser_accept(parser, "None"))
        return literal(parser, value_empty(KIND_NONE));
    parser->extras |= parser_sees(parser, "varargs") * TAKES_VARARGS |
                      parser_sees(parser, "kwargs") * TAKES_KWARGS |
                      parser_sees(parser, "caller") * TAKES_CALLER;
    return parser_named_node(parser, NODE_NAME, NULL);
}

static struct node *parse_items(struct parser *parser, enum kind kind, const char *closer)
{
    struct node *node = parser_node(parser, kind == KIND_DICT ? NODE_DICT : NODE_SEQUENCE, NULL);
    node->variant = kind;
    for (struct node **end = &node->list; parser_continues(parser, end == &node->list, closer);
         end = &(*end)->next) {
        *end = parser_expression(parser);
        if (kind == KIND_DICT) {
            parser_expect(parser, ":");
            end = &(*end)->next;
            *end = parser_expression(parser);
        }
    }
    return node;
}

static struct node *parse_primary(struct parser *parser)
{
    if (parser->token.kind == LEXEME_LITERAL)
        return parse_literal(parser);
    if (parser->token.kind == LEXEME_NAME)
        return parse_name(parser);
    if (parser_accept(parser, "["))
        return parse_items(parser, KIND_LIST, "]");
    if (parser_accept(parser, "{"))
        return parse_items(parser, KIND_DICT, "}");
    if (!parser_accept(parser, "("))
        parser_unexpected(parser, "an expression");
    if (parser_sees(parser, ")"))
        return parse_items(parser, KIND_TUPLE, ")");
    struct node *node = parser_tuple(parser, true);
    parser_expect(parser, ")");
    return node;
}

static bool sees_keyword(const struct parser *parser)
{
    if (parser->token.kind != LEXEME_NAME)
        return false;
    struct parser ahead = *parser;
    lexer_advance(&ahead.token);
    return parser_sees(&ahead, "=");
}

/* After the opening bracket. */
static struct node *parse_arguments(struct parser *parser, struct node *call)
{
    bool named = false;
    for (struct node **end = &call->list; parser_continues(parser, end == &call->list, ")");
         end = &(*end)->next) {
        if (parser_sees(parser, "*") || parser_sees(parser, "**"))
            run_fail(parser->run, "unpacking arguments with '%.*s' is not supported",
                     SPELLED(parser->token.value));
        if (sees_keyword(parser)) {
            named = true;
            *end = parser_named_node(parser, NODE_KEYWORD, NULL);
            parser_expect(parser, "=");
            (*end)->left = parser_expression(parser);
        } else if (named) {
            parser_unexpected(parser, "a named argument");
        } else {
            *end = parser_expression(parser);
        }
    }
    return call;
}

static struct node *parse_bound(struct parser *parser, bool present)
{
    present = present && !parser_sees(parser, ":") && !parser_sees(parser, "]");
    return present ? parser_expression(parser) : literal(parser, value_empty(KIND_NONE));
}

/* After the opening bracket. */
static struct node *parse_subscript(struct parser *parser, struct node *owner)
{
    struct node *node = parser_node(parser, NODE_SUBSCRIPT, owner);
    struct node *first = parser_sees(parser, ":") ? parse_bound(parser, false) : parser_tuple(parser, true);
    if (parser_accept(parser, ":")) {
        node->kind = NODE_SLICE;
        node->list = first;
        first->next = parse_bound(parser, true);
        first->next->next = parse_bound(parser, parser_accept(parser, ":"));
    } else {
        node->right = first;
    }
    parser_expect(parser, "]");
    return node;
}

static struct node *parse_postfixes(struct parser *parser, struct node *node)
{
    for (;;) {
        if (parser_accept(parser, "[")) {
            node = parse_subscript(parser, node);
        } else if (parser_accept(parser, "(")) {
            node = parse_arguments(parser, parser_node(parser, NODE_CALL, node));
        } else if (!parser_accept(parser, ".")) {
            return node;
        } else if (parser->token.value.kind == KIND_INTEGER) {
            node = parser_node(parser, NODE_SUBSCRIPT, node);
            node->right = parse_literal(parser);
        } else {
            node = parser_named_node(parser, NODE_ATTRIBUTE, node);
        }
    }
}

struct node *parser_filter(struct parser *parser, struct node *operand)
{
    struct node *node = parser_named_node(parser, NODE_FILTER, operand);
    node->builtin = builtin_filter(node->value);
    return parser_accept(parser, "(") ? parse_arguments(parser, node) : node;
}

/* After `is`. One argument needs no brackets. */
static struct node *parse_test(struct parser *parser, struct node *operand)
{
    bool negated = parser_accept(parser, "not");
    struct node *node = parser_named_node(parser, NODE_TEST, operand);
    node->builtin = builtin_test(node->value);
    bool name = parser->token.kind == LEXEME_NAME && !parser_sees(parser, "else") &&
                !parser_sees(parser, "or") && !parser_sees(parser, "and");
    if (parser_accept(parser, "("))
        parse_arguments(parser, node);
    else if (name || parser->token.kind == LEXEME_LITERAL || parser_sees(parser, "[") ||
             parser_sees(parser, "{"))
        node->list = parse_postfixes(parser, parse_primary(parser));
    return negated ? parser_node(parser, NODE_NOT, node) : node;
}

static struct node *parse_signed(struct parser *parser)
{
    bool negate = parser_accept(parser, "-");
    if (!negate && !parser_accept(parser, "+"))
        return parse_postfixes(parser, parse_primary(parser));
    run_enter(parser->run);
    struct node *node = parser_node(parser, NODE_SIGN, parse_signed(parser));
    node->variant = negate;
    run_leave(parser->run);
    return node;
}

static struct node *parse_filtered(struct parser *parser)
{
    for (struct node *node = parse_signed(parser);;) {
        if (parser_accept(parser, "|"))
            node = parser_filter(parser, node);
        else if (parser_accept(parser, "is"))
            node = parse_test(parser, node);
        else
            return node;
    }
}

static const struct infix *accept_infix(struct parser *parser, int lowest)
{
    for (size_t i = 0; i < COUNT_OF(infixes); i++)
        if ((int)infixes[i].level >= lowest && parser_accept(parser, infixes[i].word))
            return &infixes[i];
    return NULL;
}

/* An expression whose operators are of level `lowest` or bind tighter. */
static struct node *parse_infixes(struct parser *parser, int lowest)
{
    run_enter(parser->run);
    struct node *left = lowest <= LEVEL_NOT && parser_accept(parser, "not")
                            ? parser_node(parser, NODE_NOT, parse_infixes(parser, LEVEL_NOT))
                            : parse_filtered(parser);
    struct node **chain = NULL; /* the end of a comparison such as a < b < c */
    for (const struct infix *infix; (infix = accept_infix(parser, lowest));) {
        struct node *node = parser_node(parser, infix->kind, NULL);
        node->variant = infix->variant;
        if (infix->kind == NODE_RELATION && infix->variant == NOT_IN)
            parser_expect(parser, "in");
        node->right = parse_infixes(parser, (int)infix->level + 1);
        if (infix->kind != NODE_RELATION) {
            node->left = left;
            left = node;
            continue;
        }
        if (!chain) {
            left = parser_node(parser, NODE_COMPARISON, left);
            chain = &left->list;
        }
        *chain = node;
        chain = &node->next;
    }
    run_leave(parser->run);
    return left;
}

struct node *parser_expression(struct parser *parser)
{
    run_enter(parser->run);
    struct node *node = parse_infixes(parser, LEVEL_OR);
    while (parser_accept(parser, "if")) {
        node = parser_node(parser, NODE_CONDITIONAL, node);
        node->condition = parse_infixes(parser, LEVEL_OR);
        node->right = parser_accept(parser, "else") ? parser_expression(parser) : NULL;
    }
    run_leave(parser->run);
    return node;
}

struct node *parser_tuple(struct parser *parser, bool conditional)
{
    struct node *last = conditional ? parser_expression(parser) : parse_infixes(parser, LEVEL_OR);
    if (!parser_sees(parser, ","))
        return last;
    struct node *tuple = parser_node(parser, NODE_SEQUENCE, NULL);
    tuple->variant = KIND_TUPLE;
    tuple->list = last;
    while (parser_accept(parser, ",") && !parser_sees(parser, ")") && !parser_sees(parser, "}}") &&
           !parser_sees(parser, "%}")) {
        last->next = conditional ? parser_expression(parser) : parse_infixes(parser, LEVEL_OR);
        last = last->next;
    }
    return tuple;
}
