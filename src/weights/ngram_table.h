/* Embeddings of hashed n-grams. Such tables are far larger than what a token reads of them, so they stay on
 * disk. */
#pragma once

#include "weights/slice.h"

enum { LONGEST_NGRAM = 8, MOST_NGRAM_HEADS = 256 };

/* Each n from 2 up to `length` has as many heads. A head's row is the XOR of the latest n ids times their
 * multipliers, modulo its number of rows. */
struct ngram_table {
    size_t length, heads, width;
    uint64_t multipliers[LONGEST_NGRAM];
    size_t head_starts[MOST_NGRAM_HEADS + 1];
    size_t vocabulary;
    const uint32_t *id_map;      /* [vocabulary], or NULL to hash the ids themselves */
    size_t padding;              /* the token that stands for those before the start */
    bool restarts;               /* and for those before an earlier such token */
    const struct weight **parts; /* whose rows follow each other */
    size_t part_count;
};

/* Some heads of a table. The others give zeros. */
struct ngram_lookup {
    const struct ngram_table *table;
    struct range heads;
};

size_t ngram_lookup_bytes(const struct ngram_lookup *lookup);

/* Appends the parts of files that it may read. */
bool ngram_lookup_want(const struct ngram_lookup *lookup, struct byte_regions *wanted);

/* `ids` is [tokens][length]: the latest first, each plus one, and 0 before the start. `out` is
 * [tokens][heads][width], and may start where they do. */
bool ngram_lookup_read(const struct ngram_lookup *lookup, const float *ids, size_t tokens, float *out);
