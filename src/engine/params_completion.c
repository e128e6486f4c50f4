/* The part of a request that is about plain prompts. */
#include "base/json_fields.h"
#include "engine/engine.h"

static bool read_prompt(struct request_params *params, const json_t *prompt,
                        const struct text_processor *text_processor, struct tokens *tokens)
{
    bool adds_special = true;
    if (json_is_string(prompt))
        return field_truth(params->body, "add_special_tokens", &adds_special) &&
               params_encode_prompt(params, text_processor, json_string_value(prompt),
                                    json_string_length(prompt), adds_special ? TEXT_PLAIN : TEXT_FRAGMENT,
                                    tokens);
    return json_is_array(prompt)
               ? params_read_token_ids(prompt, "prompt", text_processor->vocabulary, tokens)
               : failure("prompt is required, as a string, token ids, or an array of either");
}

static json_t *text_of_prompt(json_t *prompt, const struct text_processor *text_processor,
                              const struct tokens *tokens)
{
    if (json_is_string(prompt))
        return json_incref(prompt);
    struct buffer text = {0};
    text_processor_decode(text_processor, tokens->ids, tokens->count, &text);
    json_t *string = text.failed ? NULL : json_of_bytes(text.data, text.size);
    buffer_free(&text);
    return string;
}

static bool read_prompts(struct request_params *params, const struct text_processor *text_processor)
{
    json_t *given = json_member(params->body, "prompt"), *first = json_array_get(given, 0);
    bool several = json_is_string(first) || json_is_array(first), echo = false;
    size_t count = several ? json_array_size(given) : 1;
    if (count * params->copies > YOKE_MAX_CHOICES)
        return failure("prompt and n come to %zu choices, but the limit is %d", count * params->copies,
                       YOKE_MAX_CHOICES);
    bool ok = field_truth(params->body, "echo", &echo) && params_make_prompts(params, count);
    params->echoes = echo ? json_new_array() : NULL;
    for (size_t i = 0; ok && i < count; i++) {
        json_t *prompt = several ? json_array_get(given, i) : given;
        ok = read_prompt(params, prompt, text_processor, &params->prompts[i]) &&
             (!echo || list_add(params->echoes, text_of_prompt(prompt, text_processor, &params->prompts[i])));
    }
    return ok;
}

bool params_read_completion(struct request_params *params, struct engine *engine)
{
    const json_t *body = params->body, *logprobs = json_member(body, "logprobs");
    size_t best_of = 0;
    params->scored = logprobs && !json_is_false(logprobs);
    bool ok = params_read_settings(params, engine) &&
              field_count(body, "best_of", 1, YOKE_MAX_CHOICES, &best_of) &&
              (best_of <= params->copies || failure("best_of above n is not supported")) &&
              (json_is_boolean(logprobs) ||
               field_count(body, "logprobs", 0, MOST_ALTERNATIVES, &params->alternatives)) &&
              params_read_format(params) && read_prompts(params, engine->text_processor) &&
              params_finish(params, engine);
    params->continues_text = !params->grammar;
    return ok;
}

bool params_read_logits(struct request_params *params, struct engine *engine)
{
    if (!params_read_completion(params, engine))
        return false;
    params->caller_samples = true;
    params->drafts = 0;
    return (params_choices(params) == 1 && !params->scored && !params->grammar && !params->allowed) ||
           failure("a request for logits has one choice, and no logprobs, schema, min_tokens or "
                   "allowed_token_ids");
}
