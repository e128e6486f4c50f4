/* Byte-pair encoding of one word. */
#pragma once

#include "text/tokenizer/vocabulary.h"
#include "text/tokens.h"

struct merge {
    int32_t left, right, result;
    uint32_t rank; /* the lowest goes first, and among equals the leftmost */
};

struct bpe {
    struct vocabulary vocabulary;
    struct merge *merges;
    size_t merge_count, merge_capacity;
    int32_t unknown; /* or -1, which drops what the vocabulary cannot spell */
    bool fuse_unknown, byte_fallback;
    bool ignore_merges; /* a word that is a token is taken whole */

    /* Made by bpe_index. */
    uint32_t *slots; /* open addressing; the index of a merge + 1 */
    size_t slot_mask;
    int32_t character_ids[ALPHABET_END], byte_ids[256]; /* or -1 */
};

bool bpe_add_merge(struct bpe *bpe, struct merge merge);
bool bpe_index(struct bpe *bpe); /* once all tokens and merges are in */
void bpe_free(struct bpe *bpe);

/* Memory that the words of one text share. It starts zeroed. */
struct bpe_work {
    struct bpe_symbol *symbols;
    size_t symbol_count, symbol_capacity;
    uint64_t *queue; /* a heap of rank << 32 | symbol */
    size_t queue_count, queue_capacity;
};

bool bpe_encode(const struct bpe *bpe, struct bpe_work *work, struct span word, struct tokens *tokens);
void bpe_work_free(struct bpe_work *work);
