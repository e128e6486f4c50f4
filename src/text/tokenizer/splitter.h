/* tokenizer.json's "pre_tokenizer": cuts text into words. A zeroed one leaves it whole. */
#pragma once

#include "text/tokenizer/normalizer.h"

enum behavior { ISOLATED, REMOVED, MERGED_WITH_PREVIOUS, MERGED_WITH_NEXT, CONTIGUOUS };

struct splitter {
    struct splitter_step {
        enum { SPLIT_AT_PATTERN, SPLIT_MARK_SPACES, SPLIT_SPELL_BYTES } kind;
        struct pattern *pattern;
        enum behavior behavior; /* of what the pattern matches, or with `invert` of the rest */
        bool invert;
        struct span mark;
        enum prepend prepend;
    } steps[3 * MOST_PARTS]; /* ByteLevel makes up to three */
    size_t count;
};

bool splitter_read(struct splitter *splitter, const json_t *section); /* borrows from `section` */
void splitter_free(struct splitter *splitter);

/* The cutting of one text. Set the first four members and zero the rest. */
struct splitting {
    const struct splitter *splitter;
    struct searcher *searcher;
    bool (*take)(void *context, struct span word); /* gets each word in order, never an empty one */
    void *context;
    struct buffer rewritten[3 * MOST_PARTS]; /* by step */
};

bool splitting_run(struct splitting *splitting, struct text_piece piece);
void splitting_free(struct splitting *splitting);
