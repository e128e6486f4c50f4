/* A model's tokenizer, chat template, stop tokens and sampling defaults. */
#pragma once

#include "device/sampling.h"
#include "models/model.h"
#include "text/chat.h"
#include "text/grammar.h"

/* Once it is loaded, any number of threads may use it. */
struct text_processor {
    /* NULL for random weights without one. Their ids are a text's bytes, and they write numbers. */
    struct tokenizer *tokenizer;
    struct chat_template *chat;
    struct tokens stops;
    size_t vocabulary;
    struct sampling sampling; /* that generation_config.json asks for */
};

/* Fills what a zeroed language still lacks. `template` is Jinja to use in place of the model's, or NULL. */
bool text_processor_load(struct text_processor *text_processor, const struct model *model, bool random,
                         const char *template);

/* As in mlx-lm, XTC never rules out the end of a line or of the reply. The caller frees `sampling->spared`.
 */
bool text_processor_spare_endings(const struct text_processor *text_processor, struct sampling *sampling);

void text_processor_free(struct text_processor *text_processor);

/* The tokens that end a reply. Either source may be NULL. */
bool text_processor_stops(const struct tokenizer *tokenizer, const struct model *model, struct tokens *stops);

/* For matchers. Release it with token_trie_free. */
struct token_trie *text_processor_token_trie(const struct text_processor *text_processor);

enum text_form {
    TEXT_PLAIN,    /* which gets what the tokenizer puts around a text, such as BOS */
    TEXT_FRAGMENT, /* which does not */
    TEXT_RENDERED, /* by the chat template */
};

/* Appends a text's tokens. */
bool text_processor_encode(const struct text_processor *text_processor, const char *text, size_t size,
                           enum text_form form, struct tokens *tokens);

/* The same for a prompt, but of one far beyond `context` tokens only a start, which is beyond it too. Then it
 * is not `whole`. */
bool text_processor_encode_prompt(const struct text_processor *text_processor, const char *text, size_t size,
                                  enum text_form form, size_t context, struct tokens *tokens, bool *whole);

/* Appends the tokens' text. Without a tokenizer they have none. */
bool text_processor_decode(const struct text_processor *text_processor, const int32_t *ids, size_t count,
                           struct buffer *text);
