/* One completion as it is decoded: what to sample, each token's text, and whether that was the last. */
#pragma once

#include "engine/text_processor.h"

/* Set the members up to `matcher`, and zero the rest. */
struct generation {
    const struct text_processor *text_processor;
    const struct tokens *stops;
    size_t most;             /* tokens, at least 1 */
    struct matcher *matcher; /* or NULL; generation_free frees it */

    struct sampling sampling;
    struct detokenizer detokenizer;
    size_t sampled;     /* with a stop token */
    int32_t token;      /* the latest */
    bool stopped;       /* whether that was a stop token, which has no text */
    const char *finish; /* "stop" or "length", once the reply is whole */
};

bool generation_start(struct generation *generation, const struct sampling *sampling);
void generation_free(struct generation *generation);

/* Has the matcher follow a sampled token, unless that ends the reply. This and its masks may take long. */
bool generation_match(const struct generation *generation, const struct sample *sample);

/* What `finish` will be after a sample that any matcher has followed. */
const char *generation_finish_after(const struct generation *generation, const struct sample *sample);

/* Gives a request the sampling and the mask for the next token. */
bool generation_describe(struct generation *generation, struct sample_request *request);

/* Takes the next token, and appends its text. Any matcher must have followed it. */
bool generation_advance(struct generation *generation, const struct sample *sample, struct buffer *text);

/* Appends the text that was held back. */
bool generation_flush(struct generation *generation, struct buffer *text);
