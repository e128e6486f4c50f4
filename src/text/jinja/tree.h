/* A parsed template. Comments give each node's members; a `list` and a `body` are chained by `next`. */
#pragma once

#include "text/jinja/value.h"

enum node_kind {
    NODE_LITERAL,     /* value */
    NODE_NAME,        /* value */
    NODE_SEQUENCE,    /* list; variant is KIND_LIST or KIND_TUPLE */
    NODE_DICT,        /* list of keys and values in turn */
    NODE_ATTRIBUTE,   /* left.value */
    NODE_SUBSCRIPT,   /* left[right] */
    NODE_SLICE,       /* left[list of three] */
    NODE_CALL,        /* left(list) */
    NODE_KEYWORD,     /* value=left, in a list of arguments or parameters */
    NODE_FILTER,      /* left | value(list) */
    NODE_TEST,        /* left is value(list) */
    NODE_SIGN,        /* -left if variant, else +left */
    NODE_OPERATION,   /* left, right; variant is an enum operation */
    NODE_COMPARISON,  /* left, and a list of NODE_RELATION */
    NODE_RELATION,    /* right; variant is an enum relation, IN or NOT_IN */
    NODE_NOT,         /* left */
    NODE_AND,         /* left, right */
    NODE_OR,          /* left, right */
    NODE_CONDITIONAL, /* left if condition else right */
    NODE_CAPTURE,     /* the text that body writes */
    NODE_FUNCTION,    /* a macro named value, of a list of NODE_KEYWORD, and body; variant: enum extras */

    NODE_OUTPUT, /* right */
    NODE_SET,    /* left = right */
    NODE_IF,     /* if condition: body, else list */
    NODE_FOR,    /* for left in right if condition: body, else list */
    NODE_WITH,   /* list of NODE_SET, and body */
    NODE_BREAK,
    NODE_CONTINUE,
};

enum { IN = 16, NOT_IN = 32 }; /* beyond enum relation */

/* A macro takes these only if its body names them. */
enum extras { TAKES_VARARGS = 1, TAKES_KWARGS = 2, TAKES_CALLER = 4 };

struct node {
    enum node_kind kind;
    int line, variant;
    struct value value;
    const struct builtin *builtin; /* of a filter or test; NULL if there is none of that name */
    struct node *left, *right, *condition, *list, *body, *next;
};

/* The statements of a template, in the run's arena. */
const struct node *tree_parse(struct render_state *run, struct value source);
