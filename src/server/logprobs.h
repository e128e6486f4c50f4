/* A choice's logprobs. They take 8 bytes each here, and some 70 as JSON text. So a response holds only a
 * placeholder for a list of them, which is expanded piece by piece as the client reads. */
#pragma once

#include "base/json.h"
#include "yoke/engine.h"

/* Set the first two members, and zero the rest. */
struct logprobs {
    const yoke_engine *engine;
    size_t alternatives;
    struct buffer tokens;
    size_t count;
    size_t characters; /* of the tokens' text */
};

/* A list has an item for each token. */
enum logprobs_list {
    LOGPROBS_ENTRIES, /* as OpenAI's chat has them, with each token's id */
    LOGPROBS_TOKENS,  /* this and the rest are the columns of OpenAI's completions */
    LOGPROBS_VALUES,
    LOGPROBS_ALTERNATIVES,
    LOGPROBS_OFFSETS,
};

/* The first score is the token's own, which is NAN for a prompt's first. */
bool logprobs_add(struct logprobs *logprobs, const yoke_logprob *scores, size_t count);

/* Appends one token's item of a list, as JSON. */
bool logprobs_write(const struct logprobs *logprobs, enum logprobs_list list, size_t index,
                    struct buffer *text);

void logprobs_free(struct logprobs *logprobs);
