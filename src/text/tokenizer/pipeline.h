/* A tokenizer's stages, and the two kinds of file that describe them. */
#pragma once

#include "text/tokenizer/added.h"
#include "text/tokenizer/bpe.h"
#include "text/tokenizer/decoder.h"
#include "text/tokenizer/splitter.h"
#include "text/tokenizer/wordpiece.h"

struct tokenizer {
    json_t *description; /* tokenizer.json without its vocabulary and merges; the stages borrow from it */
    struct added_set added_raw;
    struct normalizer normalizer;
    struct added_set added_normalized;
    struct splitter splitter;
    struct bpe bpe;
    struct wordpiece wordpiece; /* which takes the place of the merges, if it has the vocabulary */
    struct special_tokens around_text, around_pair;
    bool refuses_pairs; /* the post-processor has another form for them */
    struct token_decoder decoder;
    struct vocabulary added;          /* the added tokens that the model's vocabulary lacks */
    struct vocabulary respelled;      /* those that the normalizer changes: they decode as it leaves them */
    struct added_set added_spellings; /* all added tokens, as a text has them */
    int32_t end;
};

/* Each fills a zeroed tokenizer, which the caller frees even after a failure. */
bool tokenizer_read_json(struct tokenizer *tokenizer, const char *path, const char *folder,
                         const json_t *config);
bool tokenizer_read_tiktoken(struct tokenizer *tokenizer, const char *path, const json_t *config);

/* Follows the vocabulary and the added tokens. */
bool post_processor_read(struct tokenizer *tokenizer, const json_t *section);

/* The pre-tokenizer of Kimi, whose files have none. */
extern const char KIMI_PATTERN[];
