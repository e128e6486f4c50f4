/* N-gram lookup: proposes that a text goes on as it did where it last ended alike. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { LONGEST_MATCH = 32 };

/* The next token would be the one `distance` before it. */
struct ngram_match {
    size_t distance;
    size_t length; /* how many agree before the two, up to LONGEST_MATCH */
};

/* The longest match for the end of at least one token. Among equals it takes the one nearest to `habit`: the
 * distance at which the text was last copied, or 0. An edit goes on close to there. */
struct ngram_match ngram_find(const int32_t *tokens, size_t count, size_t habit);
