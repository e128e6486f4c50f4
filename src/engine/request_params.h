/* What a request asks of the model, as read from its body. */
#pragma once

#include "engine/text_processor.h"
#include "models/images.h"
#include "text/output_parser.h"
#include "yoke/engine.h"

/* Zeroed, they are empty. */
struct request_params {
    json_t *body;              /* owns all JSON that the rest points to */
    struct tokens *prompts;    /* each gets `copies` choices */
    struct image_spans images; /* of a chat's */
    size_t prompt_count, copies;
    size_t context; /* set before it is read. A prompt far beyond it is `cut_short` */
    bool cut_short;
    size_t max_tokens;
    size_t drafts; /* the most in a step */
    struct sampling sampling;
    struct score *biases;
    struct tokens stops; /* tokens. The model's are among them, unless it is `endless` */
    bool endless;
    bool keeps_stop_string;
    size_t min_tokens;
    uint8_t *allowed, *allowed_early; /* masks or NULL: for all tokens, and for those before `min_tokens` */
    bool streams;
    bool caller_samples;
    bool continues_text; /* so a space at the start of the first token is kept */
    bool scored;         /* with so many `alternatives` to each token */
    size_t alternatives;
    json_t *echoes; /* or NULL: the prompts' texts, which start the answers and are scored too */

    struct buffer text; /* of a conversation */
    struct reply_form form;
    size_t reasoning_budget; /* in tokens, after which come those of `conclusion` */
    struct tokens conclusion;
    struct grammar *grammar; /* or NULL */
    const struct token_trie *token_trie;

    const struct model *pooled_model; /* NULL unless the prompts are inputs to embed or to score */
    size_t *second_segments;          /* [prompt_count], as in struct sequence */
    size_t dimensions;
    bool normalizes;
};

static inline size_t params_choices(const struct request_params *params)
{
    return params->prompt_count * params->copies;
}

struct engine;

/* These fill the params from their body: one with OpenAI's fields for a chat, or for a completion. */
bool params_read_chat(struct request_params *params, struct engine *engine);
bool params_read_completion(struct request_params *params, struct engine *engine);

bool params_read_logits(struct request_params *params, struct engine *engine); /* a completion's too */

/* The same for an embedding model or a reranker. */
bool params_read_embedding(struct request_params *params, const struct engine *engine);
bool params_read_rerank(struct request_params *params, const struct engine *engine);

/* These fill `form` from the tools and the choice among them. The first leaves only functions in the body. */
bool params_read_tools(struct request_params *params);
bool params_read_tool_choice(struct request_params *params);

/* The part of a chat that gives the prompt. */
bool params_read_conversation(struct request_params *params, const struct engine *engine);

/* Appends those of a list, which may be NULL. */
bool params_read_token_ids(const json_t *list, const char *name, size_t vocabulary, struct tokens *tokens);

/* Appends the tokens of a prompt. */
bool params_encode_prompt(struct request_params *params, const struct text_processor *text_processor,
                          const char *text, size_t size, enum text_form form, struct tokens *tokens);

/* The parts that both share: how tokens are chosen, the answer's schema, room for prompts, and the grammar.
 */
bool params_read_settings(struct request_params *params, const struct engine *engine);
bool params_read_format(struct request_params *params);
bool params_make_prompts(struct request_params *params, size_t count);
bool params_finish(struct request_params *params, struct engine *engine);

void params_free(struct request_params *params);
