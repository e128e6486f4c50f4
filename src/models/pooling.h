/* Embedding models and rerankers, whose hidden states are pooled instead of sampled from.
 * sentence-transformers' files say how. docs/reference/embeddings.md tells which of their settings count. */
#pragma once

#include "models/family.h"

/* The member of the config that holds those files, since the other ranks get none of them. */
#define POOLING_FILES_KEY "sentence_transformers_files"

enum pooling_mode {
    POOLING_NONE, /* the model generates text */
    POOLING_CLS,
    POOLING_MAX,
    POOLING_MEAN,
    POOLING_MEAN_SQRT_LEN,
    POOLING_WEIGHTED_MEAN,
    POOLING_LAST_TOKEN,
};

/* Where a reranker's score comes from. */
enum score_source { SCORE_NONE, SCORE_CLASSIFIER, SCORE_LOGITS };

struct pooling {
    enum pooling_mode mode;
    bool normalizes;

    enum score_source score;
    size_t true_token, false_token; /* whose logits' difference is the score; the second may be SIZE_MAX */
    bool sigmoid;

    size_t max_tokens; /* of an input */
    bool truncates_left;
    bool templated, adds_generation_prompt; /* whether an input goes through the chat template */
    const json_t *prompts;                  /* by name; or NULL */
    const char *default_prompt;             /* its name, or NULL */
};

/* Adds the folder's files to the config, if it is an embedding model or a reranker. */
bool pooling_complete_config(const char *folder, const struct family *family, json_t *config);

/* It borrows from the config. */
struct pooling pooling_configure(const struct scope *s, const struct family *family,
                                 const struct decoder *decoder);

/* Records what takes the place of the LM head. A classifier's score is repeated across the result, so that
 * every tensor-parallel rank has a range of it. */
yoke_array *pooling_head(const struct scope *s, const struct pooling *pooling, const struct family *family,
                         const struct decoder *decoder, yoke_array *x);

/* "generate", "embed" or "rerank". */
const char *pooling_task(const struct pooling *pooling);
