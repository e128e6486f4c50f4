/* The part of an order that is about plain prompts. */
#include "server/fields.h"
#include "server/service.h"

static bool read_prompt(struct order *order, const json_t *prompt, const struct text_processor *language,
                        struct tokens *tokens)
{
    if (json_is_string(prompt))
        return order_encode_prompt(order, language, json_string_value(prompt), json_string_length(prompt),
                                   TEXT_PLAIN, tokens);
    return json_is_array(prompt)
               ? order_read_token_ids(prompt, "prompt", language->vocabulary, tokens)
               : failure("prompt is required, as a string, token ids, or an array of either");
}

static json_t *text_of_prompt(json_t *prompt, const struct text_processor *language, const struct tokens *tokens)
{
    if (json_is_string(prompt))
        return json_incref(prompt);
    struct detokenizer detokenizer = {.tokenizer = language->tokenizer};
    struct buffer text = {0};
    for (size_t i = 0; language->tokenizer && i < tokens->count; i++)
        detokenizer_push(&detokenizer, tokens->ids[i], &text);
    if (language->tokenizer)
        detokenizer_finish(&detokenizer, &text);
    json_t *string = text.failed ? NULL : json_of_bytes(text.data, text.size);
    buffer_free(&text);
    return string;
}

static bool read_prompts(struct order *order, const struct text_processor *language)
{
    json_t *given = json_member(order->body, "prompt"), *first = json_array_get(given, 0);
    bool several = json_is_string(first) || json_is_array(first), echo = false;
    size_t count = several ? json_array_size(given) : 1;
    if (count * order->copies > MOST_CHOICES)
        return failure("prompt and n come to %zu choices, but the limit is %d", count * order->copies,
                       MOST_CHOICES);
    bool ok = field_truth(order->body, "echo", &echo) && order_make_prompts(order, count);
    order->echoes = echo ? json_new_array() : NULL;
    for (size_t i = 0; ok && i < count; i++) {
        json_t *prompt = several ? json_array_get(given, i) : given;
        ok = read_prompt(order, prompt, language, &order->prompts[i]) &&
             (!echo || list_add(order->echoes, text_of_prompt(prompt, language, &order->prompts[i])));
    }
    return ok;
}

bool order_read_completion(struct order *order, struct server *server)
{
    const json_t *body = order->body, *logprobs = json_member(body, "logprobs");
    size_t best_of = 0;
    order->scored = logprobs && !json_is_false(logprobs);
    return order_read_settings(order, server) && field_count(body, "best_of", 1, MOST_CHOICES, &best_of) &&
           (best_of <= order->copies || failure("best_of above n is not supported")) &&
           (json_is_boolean(logprobs) ||
            field_count(body, "logprobs", 0, MOST_ALTERNATIVES, &order->alternatives)) &&
           order_read_format(order) && read_prompts(order, server->language) && order_finish(order, server);
}
