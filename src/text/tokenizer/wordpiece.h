/* WordPiece, which spells a word with the longest tokens from its start. */
#pragma once

#include "text/tokenizer/vocabulary.h"
#include "text/tokens.h"

struct wordpiece {
    const struct vocabulary *vocabulary; /* NULL if the tokenizer has another model */
    struct span prefix;                  /* of a token that continues a word */
    size_t longest_word;                 /* in characters */
    int32_t unknown;                     /* for a word that is longer, or cannot be spelled */
};

/* `spelling` is memory that the words of one text share. */
bool wordpiece_encode(const struct wordpiece *model, struct buffer *spelling, struct span word,
                      struct tokens *tokens);
