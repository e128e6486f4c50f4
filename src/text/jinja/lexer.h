/* Cuts a template into tokens, with Jinja's trim_blocks and lstrip_blocks on. */
#pragma once

#include "text/jinja/value.h"

enum lexeme {
    LEXEME_END, /* of the template */
    LEXEME_TEXT,
    LEXEME_SIGN, /* an operator, a bracket, or one of {{ }} {% %} */
    LEXEME_NAME,
    LEXEME_LITERAL,
};

struct lexer {
    struct render_state *run;
    struct value source;
    size_t at;          /* the first byte not yet read */
    size_t counted;     /* `line` is the line of this byte */
    const char *closer; /* "}}" or "%}" inside a tag, else NULL */
    int open_brackets;

    /* The current token. A copy of the lexer can look ahead. */
    enum lexeme kind;
    struct value value;
    int line;
};

/* Copies the source into the run's arena, and reads the first token. */
struct lexer lexer_start(struct render_state *run, struct value source);
void lexer_advance(struct lexer *lexer);
