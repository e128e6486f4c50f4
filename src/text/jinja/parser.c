/* Parses statements. */
#include "text/jinja/parser.h"

#include "text/jinja/builtin.h"
#include "text/jinja/print.h"
#include "text/jinja/strings.h"

bool parser_sees(const struct parser *parser, const char *word)
{
    return (parser->token.kind == LEXEME_SIGN || parser->token.kind == LEXEME_NAME) &&
           value_spells(parser->token.value, word);
}

bool parser_accept(struct parser *parser, const char *word)
{
    if (!parser_sees(parser, word))
        return false;
    lexer_advance(&parser->token);
    return true;
}

void parser_unexpected(struct parser *parser, const char *wanted)
{
    parser->run->line = parser->token.line;
    if (parser->token.kind == LEXEME_END)
        run_fail(parser->run, "expected %s, but the template ends", wanted);
    struct value found = value_str(parser->run, parser->token.value);
    run_fail(parser->run, "expected %s, not '%.*s'", wanted, SPELLED(found));
}

void parser_expect(struct parser *parser, const char *word)
{
    if (parser_accept(parser, word))
        return;
    struct value quoted = value_text("");
    string_print(parser->run, &quoted, "'%s'", word);
    parser_unexpected(parser, string_terminated(parser->run, quoted));
}

struct node *parser_node(struct parser *parser, enum node_kind kind, struct node *left)
{
    struct node *node = run_allocate(parser->run, 1, sizeof *node);
    *node = (struct node){.kind = kind, .line = parser->token.line, .left = left};
    return node;
}

struct node *parser_named_node(struct parser *parser, enum node_kind kind, struct node *left)
{
    if (parser->token.kind != LEXEME_NAME)
        parser_unexpected(parser, "a name");
    struct node *node = parser_node(parser, kind, left);
    node->value = parser->token.value;
    lexer_advance(&parser->token);
    return node;
}

bool parser_continues(struct parser *parser, bool first, const char *closer)
{
    if (first || parser_accept(parser, ","))
        return !parser_accept(parser, closer);
    parser_expect(parser, closer);
    return false;
}

static struct node *parse_statements(struct parser *parser);

/* The rest of the tag, and the statements up to a tag that ends or divides a block. */
static struct node *parse_body(struct parser *parser)
{
    parser_accept(parser, ":");
    parser_expect(parser, "%}");
    return parse_statements(parser);
}

static struct node *parse_block(struct parser *parser, const char *end, bool in_loop)
{
    bool outer = parser->in_loop;
    parser->in_loop = in_loop;
    struct node *body = parse_body(parser);
    parser->in_loop = outer;
    if (end)
        parser_expect(parser, end);
    return body;
}

/* What can be assigned to: a name, a namespace's member, or a tuple of those. */
static struct node *parse_target(struct parser *parser)
{
    struct node *tuple = parser_node(parser, NODE_SEQUENCE, NULL), **end = &tuple->list;
    bool several = false;
    run_enter(parser->run);
    do {
        if (parser_accept(parser, "(")) {
            *end = parse_target(parser);
            parser_expect(parser, ")");
        } else {
            *end = parser_named_node(parser, NODE_NAME, NULL);
            if (parser_accept(parser, "."))
                *end = parser_named_node(parser, NODE_ATTRIBUTE, *end);
        }
        end = &(*end)->next;
        several |= parser_sees(parser, ",");
    } while (parser_accept(parser, ",") && !parser_sees(parser, ")"));
    run_leave(parser->run);
    return several ? tuple : tuple->list;
}

static struct node *parse_if(struct parser *parser)
{
    struct node *node = parser_node(parser, NODE_IF, NULL);
    node->condition = parser_tuple(parser, false);
    node->body = parse_body(parser);
    run_enter(parser->run);
    if (parser_accept(parser, "elif"))
        node->list = parse_if(parser);
    else if (parser_accept(parser, "else"))
        node->list = parse_block(parser, "endif", parser->in_loop);
    else
        parser_expect(parser, "endif");
    run_leave(parser->run);
    return node;
}

static struct node *parse_for(struct parser *parser)
{
    struct node *node = parser_node(parser, NODE_FOR, parse_target(parser));
    parser_expect(parser, "in");
    node->right = parser_tuple(parser, false);
    node->condition = parser_accept(parser, "if") ? parser_expression(parser) : NULL;
    if (parser_sees(parser, "recursive"))
        run_fail(parser->run, "a 'recursive' loop is not supported");
    node->body = parse_block(parser, NULL, true);
    node->list = parser_accept(parser, "else") ? parse_body(parser) : NULL;
    parser_expect(parser, "endfor");
    return node;
}

/* A block's text, through the filters that its tag names. */
static struct node *parse_capture(struct parser *parser, bool filtered, const char *end)
{
    struct node *capture = parser_node(parser, NODE_CAPTURE, NULL), *node = capture;
    for (; filtered; filtered = parser_accept(parser, "|"))
        node = parser_filter(parser, node);
    capture->body = parse_block(parser, end, false);
    return node;
}

static struct node *parse_set(struct parser *parser)
{
    struct node *node = parser_node(parser, NODE_SET, parse_target(parser));
    node->right = parser_accept(parser, "=") ? parser_tuple(parser, true)
                                             : parse_capture(parser, parser_accept(parser, "|"), "endset");
    return node;
}

static struct node *parse_with(struct parser *parser)
{
    struct node *node = parser_node(parser, NODE_WITH, NULL);
    for (struct node **end = &node->list; !parser_sees(parser, "%}"); end = &(*end)->next) {
        if (node->list)
            parser_expect(parser, ",");
        *end = parser_node(parser, NODE_SET, parse_target(parser));
        parser_expect(parser, "=");
        (*end)->right = parser_expression(parser);
    }
    node->body = parse_block(parser, "endwith", parser->in_loop);
    return node;
}

/* After the opening bracket. */
static void parse_parameters(struct parser *parser, struct node *function)
{
    for (struct node **end = &function->list; parser_continues(parser, end == &function->list, ")");
         end = &(*end)->next) {
        *end = parser_named_node(parser, NODE_KEYWORD, NULL);
        (*end)->left = parser_accept(parser, "=") ? parser_expression(parser) : NULL;
    }
}

static void parse_function_body(struct parser *parser, struct node *function, const char *end)
{
    int outer = parser->extras;
    parser->extras = 0;
    function->body = parse_block(parser, end, false);
    function->variant = parser->extras;
    parser->extras |= outer;
}

static struct node *parse_macro(struct parser *parser)
{
    struct node *node = parser_node(parser, NODE_SET, parser_named_node(parser, NODE_NAME, NULL));
    node->right = parser_node(parser, NODE_FUNCTION, NULL);
    node->right->value = node->left->value;
    parser_expect(parser, "(");
    parse_parameters(parser, node->right);
    parse_function_body(parser, node->right, "endmacro");
    return node;
}

static struct node *output(struct parser *parser, struct node *expression)
{
    struct node *node = parser_node(parser, NODE_OUTPUT, NULL);
    node->right = expression;
    node->line = expression->line;
    return node;
}

/* The block becomes the call's last argument, `caller`. */
static struct node *parse_call(struct parser *parser)
{
    struct node *function = parser_node(parser, NODE_FUNCTION, NULL);
    if (parser_accept(parser, "("))
        parse_parameters(parser, function);
    struct node *call = parser_expression(parser), **end = &call->list;
    if (call->kind != NODE_CALL)
        run_fail(parser->run, "'call' needs a call of a macro");
    while (*end)
        end = &(*end)->next;
    *end = parser_node(parser, NODE_KEYWORD, function);
    (*end)->value = function->value = value_text("caller");
    parse_function_body(parser, function, "endcall");
    return output(parser, call);
}

static struct node *parse_filter_block(struct parser *parser)
{
    return output(parser, parse_capture(parser, true, "endfilter"));
}

/* transformers' own tag marks a reply for training, and leaves the text alone. */
static struct node *parse_generation(struct parser *parser)
{
    return output(parser, parse_capture(parser, false, "endgeneration"));
}

/* From the tag's name up to the last tag's closer. */
static struct node *parse_tag(struct parser *parser)
{
    static const struct {
        const char *name;
        struct node *(*parse)(struct parser *parser);
    } tags[] = {
        {"if", parse_if},
        {"for", parse_for},
        {"set", parse_set},
        {"with", parse_with},
        {"macro", parse_macro},
        {"call", parse_call},
        {"filter", parse_filter_block},
        {"generation", parse_generation},
    };
    for (size_t i = 0; i < COUNT_OF(tags); i++)
        if (parser_accept(parser, tags[i].name))
            return tags[i].parse(parser);
    struct node *node =
        parser_named_node(parser, parser_sees(parser, "break") ? NODE_BREAK : NODE_CONTINUE, NULL);
    parser->run->line = node->line;
    if (node->kind != NODE_BREAK && !value_spells(node->value, "continue"))
        run_fail(parser->run, "the tag '%.*s' is not supported", SPELLED(node->value));
    if (!parser->in_loop)
        run_fail(parser->run, "'%.*s' is not directly inside a loop", SPELLED(node->value));
    return node;
}

static bool sees_end_of_block(const struct parser *parser)
{
    return parser_sees(parser, "elif") || parser_sees(parser, "else") ||
           (parser->token.kind == LEXEME_NAME &&
            string_has_affix(parser->run, parser->token.value, value_text("end"), LEFT));
}

static struct node *parse_statements(struct parser *parser)
{
    struct node *first = NULL;
    run_enter(parser->run);
    for (struct node **end = &first; parser->token.kind != LEXEME_END; end = &(*end)->next) {
        if (parser->token.kind == LEXEME_TEXT) {
            *end = output(parser, parser_node(parser, NODE_LITERAL, NULL));
            (*end)->right->value = parser->token.value;
            lexer_advance(&parser->token);
        } else if (parser_accept(parser, "{{")) {
            *end = output(parser, parser_tuple(parser, true));
            parser_expect(parser, "}}");
        } else {
            parser_expect(parser, "{%");
            if (sees_end_of_block(parser))
                break;
            *end = parse_tag(parser);
            parser_expect(parser, "%}");
        }
    }
    run_leave(parser->run);
    return first;
}

/* As in Jinja, an unknown filter or test in a branch fails only if the branch is taken. */
static void check_builtins(struct render_state *run, const struct node *node, bool in_branch)
{
    run_enter(run);
    for (; node; node = node->next) {
        run->line = node->line;
        if ((node->kind == NODE_FILTER || node->kind == NODE_TEST) && !node->builtin && !in_branch)
            builtin_refuse(run, node->kind == NODE_FILTER ? "filter" : "test", node->value);
        bool branch = node->kind == NODE_IF || node->kind == NODE_CONDITIONAL;
        const struct node *parts[] = {node->left, node->right, node->condition, node->list};
        for (size_t i = 0; i < COUNT_OF(parts); i++)
            check_builtins(run, parts[i], in_branch || branch);
        check_builtins(run, node->body, branch);
    }
    run_leave(run);
}

const struct node *tree_parse(struct render_state *run, struct value source)
{
    struct parser parser = {.run = run, .token = lexer_start(run, source)};
    const struct node *statements = parse_statements(&parser);
    if (parser.token.kind != LEXEME_END)
        run_fail(run, "'%.*s' belongs to no open block", SPELLED(parser.token.value));
    check_builtins(run, statements, false);
    return statements;
}
