/* Added tokens, which are found in the text before it is cut into words. A zeroed set is empty. */
#pragma once

#include "base/memory.h"
#include "text/tokenizer/characters.h"

struct added_token {
    struct span text;
    int32_t id;
    bool special;
    bool single_word;             /* counts only with no word character beside it */
    bool strip_left, strip_right; /* swallows the spaces beside it */
};

struct added_set {
    struct added_token *tokens; /* in the order of their bytes, once sorted */
    size_t count, capacity;
    struct arena texts;
    bool starts[256]; /* whether a token starts with this byte */
};

bool added_insert(struct added_set *set, struct added_token token); /* copies its text */
void added_sort(struct added_set *set);                             /* once all are in */
void added_free(struct added_set *set);

/* The longest token that starts at a place in a text, or NULL. */
const struct added_token *added_longest_at(const struct added_set *set, struct span text, size_t at);

/* A walk over the tokens in a text, leftmost and then longest first. Set `set` and `text`; zero the rest. */
struct added_search {
    const struct added_set *set;
    struct span text;
    size_t at;
    size_t start, end; /* of the latest token, with the spaces that it swallows */
};

int32_t added_next(struct added_search *search); /* its id, or -1 at the end */
