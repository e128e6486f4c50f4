/* tokenizer.json's "normalizer". A zeroed one changes nothing. */
#pragma once

#include "text/tokenizer/parts.h"
#include "text/tokenizer/pattern.h"

struct normalizer {
    struct normalizer_step {
        enum {
            NORMALIZE_FORM,
            NORMALIZE_LOWERCASE,
            NORMALIZE_PREPEND,
            NORMALIZE_REPLACE,
            NORMALIZE_STRIP,
            NORMALIZE_CLEAN,
            NORMALIZE_SPACE_IDEOGRAPHS,
            NORMALIZE_DROP_MARKS
        } kind;
        bool compose, compatible; /* the form */
        bool left, right;         /* what to strip */
        struct pattern *pattern;  /* what to replace */
        struct span text;         /* what to put in */
    } steps[5 * MOST_PARTS];      /* BertNormalizer makes up to five */
    size_t count;
};

bool normalizer_read(struct normalizer *normalizer, const json_t *section); /* borrows from `section` */
void normalizer_free(struct normalizer *normalizer);

/* A range of the text on its way to the model. */
struct text_piece {
    struct span text;
    bool first; /* it starts where the whole text did */
};

static inline struct text_piece piece_between(struct text_piece piece, size_t start, size_t end)
{
    return (struct text_piece){span_between(piece.text, start, end), piece.first && start == 0};
}

/* Points `piece` at its normal form, which may lie in `storage`. */
bool normalize(const struct normalizer *normalizer, struct searcher *searcher, struct text_piece *piece,
               struct buffer *storage);
