/* What a request asks of the model, in the same form for every API. */
#pragma once

#include "engine/text_processor.h"
#include "text/output_parser.h"

enum { MOST_CHOICES = 128 };

/* A zeroed order is empty. */
struct params {
    json_t *body;           /* owns all JSON that the rest points to */
    struct tokens *prompts; /* each gets `copies` choices */
    size_t prompt_count, copies;
    size_t context; /* set before it is read. A prompt far beyond it is `cut_short` */
    bool cut_short;
    size_t max_tokens;
    size_t guesses; /* the most in a step */
    struct sampling sampling;
    struct score *biases;
    struct tokens stops; /* tokens. The model's are among them, unless it is `endless` */
    bool endless;
    bool keeps_stop_string;
    size_t min_tokens;
    uint8_t *allowed, *allowed_early; /* masks or NULL: for all tokens, and for those before `min_tokens` */
    bool streams;
    bool scored; /* with so many `alternatives` to each token */
    size_t alternatives;
    json_t *echoes; /* or NULL: the prompts' texts, which start the answers and are scored too */

    struct buffer text; /* of a conversation */
    struct reply_form form;
    json_t *custom_tools;    /* their names, as keys */
    size_t reasoning_budget; /* in tokens, after which come those of `conclusion` */
    struct tokens conclusion;
    struct grammar *grammar; /* or NULL */
    const struct token_trie *token_trie;
};

static inline size_t params_choices(const struct params *params)
{
    return params->prompt_count * params->copies;
}

struct server;

/* These fill a request from its body: one with OpenAI's fields for a chat, or for a completion. */
bool params_read_chat(struct params *params, struct server *server);
bool params_read_completion(struct params *params, struct server *server);

/* Moves the fields of llama.cpp, vLLM and others to the names that the rest reads. */
bool params_rename_fields(json_t *body);

/* The part of the first that gives the prompt. */
bool params_read_conversation(struct params *params, const struct server *server);

/* Appends those of a list, which may be NULL. */
bool params_read_token_ids(const json_t *list, const char *name, size_t vocabulary, struct tokens *tokens);

/* Appends the tokens of a prompt. */
bool params_encode_prompt(struct params *params, const struct text_processor *text_processor,
                          const char *text, size_t size, enum text_form form, struct tokens *tokens);

/* The parts that both share: how tokens are chosen, the answer's schema, room for prompts, and the grammar.
 */
bool params_read_settings(struct params *params, const struct server *server);
bool params_read_format(struct params *params);
bool params_make_prompts(struct params *params, size_t count);
bool params_finish(struct params *params, struct server *server);

void params_free(struct params *params);
