/* One reply as it is written: what to sample, each token's text, and whether that was the last. */
#pragma once

#include "device/sampling.h"
#include "models/model.h"
#include "text/chat.h"
#include "text/grammar.h"

/* How a model reads and writes. Once it is loaded, any number of threads may use it. */
struct language {
    /* NULL for random weights without one. Their ids are a text's bytes, and they write numbers. */
    struct tokenizer *tokenizer;
    struct chat_template *chat;
    struct tokens stops;
    size_t vocabulary;
};

/* Fills what a zeroed language still lacks. `template` is Jinja to use in place of the model's, or NULL. */
bool language_load(struct language *language, const struct model *model, bool random, const char *template);
void language_free(struct language *language);

/* For matchers. Release it with lexicon_free. */
struct lexicon *language_lexicon(const struct language *language);

/* As tokenizer_encode. */
bool language_encode(const struct language *language, const char *text, size_t size, bool add_special,
                     struct tokens *tokens);

/* Set the members up to `matcher`, and zero the rest. */
struct generation {
    const struct language *language;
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

/* Gives a request the sampling and the mask for the next token. */
bool generation_describe(struct generation *generation, struct sample_request *request);

/* Takes the next token, and appends its text. */
bool generation_advance(struct generation *generation, const struct sample *sample, struct buffer *text);

/* Appends the text that was held back. */
bool generation_flush(struct generation *generation, struct buffer *text);
