#include "server/request_params.h"

#include <math.h>
#include <sodium.h>
#include <stdlib.h>

#include "server/fields.h"
#include "server/service.h"

enum { LARGEST_COUNT = INT32_MAX, MOST_STOP_TOKENS = 1024 };

/* Of OpenAI, llama.cpp and vLLM. They would change the answer; any other unknown field is ignored. */
static const char *const UNSUPPORTED[] = {
    "audio",     "functions",       "function_call",          "suffix",         "grammar",
    "mirostat",  "dry_multiplier",  "dynatemp_range",         "guided_grammar", "use_beam_search",
    "bad_words", "prompt_logprobs", "truncate_prompt_tokens", "chat_template",  NULL};

static const char *const NEUTRAL_AT_ONE[] = {"typical_p", "tfs_z", "length_penalty"};

static bool check_support(const json_t *body)
{
    if (json_member(body, "adapters"))
        return failure("adapters is not supported: a request cannot load files");
    if (json_member(body, "draft_model") && !json_text_is(body, "draft_model", "default_model"))
        return failure("draft_model is not supported: a request cannot load files");
    for (size_t i = 0; i < COUNT_OF(NEUTRAL_AT_ONE); i++)
        if (json_member(body, NEUTRAL_AT_ONE[i]) &&
            json_number_value(json_member(body, NEUTRAL_AT_ONE[i])) != 1)
            return failure("%s is not supported", NEUTRAL_AT_ONE[i]);
    if (json_number_value(json_member(body, "top_n_sigma")) > 0)
        return failure("top_n_sigma is not supported");
    return field_is(body, "model", JSON_STRING) && fields_unsupported(body, UNSUPPORTED);
}

static bool read_biases(struct order *order, size_t vocabulary)
{
    json_t *biases = json_member(order->body, "logit_bias"), *bias;
    const char *key;
    if (json_object_size(biases) > vocabulary)
        return failure("logit_bias has more entries than the vocabulary's %zu tokens", vocabulary);
    if (!field_is(order->body, "logit_bias", JSON_OBJECT) ||
        !(order->sampling.biases = order->biases = allocate(json_object_size(biases), sizeof *order->biases)))
        return false;
    json_object_foreach(biases, key, bias)
    {
        char *end;
        long long token = strtoll(key, &end, 10);
        if (*end || end == key || token < 0 || token > INT32_MAX || !json_is_number(bias) ||
            fabs(json_number_value(bias)) > 100)
            return failure("logit_bias must give token ids numbers from -100 to 100, unlike at '%.40s'", key);
        order->biases[order->sampling.bias_count++] =
            (struct score){(int32_t)token, (float)json_number_value(bias)};
    }
    return true;
}

static bool read_seed(const json_t *body, uint64_t *seed)
{
    const json_t *given = json_member(body, "seed");
    *seed = json_big_integer(given) ? strtoull(json_big_integer(given), NULL, 10)
                                    : (uint64_t)json_integer_value(given);
    if (!given || json_integer_value(given) == -1)
        randombytes_buf(seed, sizeof *seed);
    return !given || json_is_integer(given) || json_big_integer(given) ||
           failure("seed must be a whole number");
}

static bool read_sampling(struct order *order, const struct server *server)
{
    const json_t *body = order->body;
    struct sampling *sampling = &order->sampling;
    *sampling = server->settings->sampling;
    size_t *recent = sampling->penalty_tokens;
    order->guesses = SIZE_MAX;
    return field_count(body, "num_draft_tokens", 0, LARGEST_COUNT, &order->guesses) &&
           field_real(body, "temperature", &sampling->temperature) &&
           field_real(body, "top_p", &sampling->top_p) && field_real(body, "min_p", &sampling->min_p) &&
           field_count(body, "top_k", -1, LARGEST_COUNT, &sampling->top_k) &&
           field_real(body, "repetition_penalty", &sampling->repetition_penalty) &&
           field_real(body, "presence_penalty", &sampling->presence_penalty) &&
           field_real(body, "frequency_penalty", &sampling->frequency_penalty) &&
           field_count(body, "repetition_context_size", -1, LARGEST_COUNT, &recent[PENALTY_REPETITION]) &&
           field_count(body, "presence_context_size", -1, LARGEST_COUNT, &recent[PENALTY_PRESENCE]) &&
           field_count(body, "frequency_context_size", -1, LARGEST_COUNT, &recent[PENALTY_FREQUENCY]) &&
           field_real(body, "xtc_probability", &sampling->xtc_probability) &&
           field_real(body, "xtc_threshold", &sampling->xtc_threshold) && read_seed(body, &sampling->seed) &&
           read_biases(order, server->language->vocabulary) &&
           sampling_check(sampling, server->language->vocabulary) &&
           language_spare_endings(server->language, sampling);
}

static bool read_stops(struct order *order)
{
    json_t *stop = json_member(order->body, "stop");
    if (json_is_string(stop))
        field_set(order->body, "stop", json_pack("[O]", stop));
    const json_t *stops = order->form.stops = json_member(order->body, "stop");
    bool valid = !stops || json_is_array(stops);
    for (size_t i = 0; i < json_array_size(stops); i++)
        valid &= json_is_string(json_array_get(stops, i));
    return valid || failure("stop must be a string, or an array of strings");
}

bool order_read_format(struct order *order)
{
    json_t *format = json_member(order->body, "response_format"), *inner = json_member(format, "json_schema");
    const char *type = type_of(format, format ? "" : "text");
    if (strcmp(type, "text") == 0)
        return true;
    if (strcmp(type, "json_object") == 0 && !json_member(format, "schema"))
        field_set(format, "schema", json_pack("{s:s}", "type", "object"));
    else if (strcmp(type, "json_object") != 0 && strcmp(type, "json_schema") != 0)
        return failure("response_format must be an object whose type is text, json_object or json_schema");
    order->form.bare = json_is_true(json_member(format, "unquoted"));
    order->form.schema = json_member(inner ? inner : format, "schema");
    return order->form.schema || failure("response_format lacks json_schema.schema");
}

bool order_read_settings(struct order *order, const struct server *server)
{
    const json_t *body = order->body;
    order->max_tokens = server->settings->max_tokens;
    order->copies = 1;
    return order_rename_fields(order->body) && check_support(body) &&
           field_count(body, "max_tokens", -1, LARGEST_COUNT, &order->max_tokens) &&
           field_count(body, "max_completion_tokens", -1, LARGEST_COUNT, &order->max_tokens) &&
           field_count(body, "n", 1, MOST_CHOICES, &order->copies) &&
           field_truth(body, "stream", &order->streams) && field_is(body, "stream_options", JSON_OBJECT) &&
           field_truth(body, "ignore_eos", &order->endless) &&
           field_truth(body, "include_stop_str_in_output", &order->keeps_stop_string) &&
           field_count(body, "min_tokens", 0, LARGEST_COUNT, &order->min_tokens) &&
           field_count(body, "top_logprobs", -1, MOST_ALTERNATIVES, &order->alternatives) &&
           read_sampling(order, server) && read_stops(order);
}

bool order_read_token_ids(const json_t *list, const char *name, size_t vocabulary, struct tokens *tokens)
{
    for (size_t i = 0; i < json_array_size(list); i++) {
        const json_t *item = json_array_get(list, i);
        int32_t id = (int32_t)json_integer_value(item);
        if (!json_is_integer(item) || (uint64_t)json_integer_value(item) >= vocabulary)
            return failure("%s: item %zu is not a token id below %zu", name, i, vocabulary);
        if (!tokens_append(tokens, &id, 1))
            return false;
    }
    return !list || json_is_array(list) || failure("%s must be an array of token ids", name);
}

static bool read_stop_tokens(struct order *order, const struct text_processor *language)
{
    const json_t *given = json_member(order->body, "stop_token_ids");
    return (json_array_size(given) <= MOST_STOP_TOKENS ||
            failure("stop_token_ids has more than the limit of %d items", MOST_STOP_TOKENS)) &&
           order_read_token_ids(given, "stop_token_ids", language->vocabulary, &order->stops) &&
           ((order->endless && !order->grammar) ||
            tokens_append(&order->stops, language->stops.ids, language->stops.count));
}

static bool make_masks(struct order *order, size_t vocabulary)
{
    struct tokens listed = {0};
    bool ok = order_read_token_ids(json_member(order->body, "allowed_token_ids"), "allowed_token_ids",
                                   vocabulary, &listed);
    bool wanted = ok && (listed.count || order->min_tokens);
    if (wanted && order->grammar)
        ok = failure("allowed_token_ids and min_tokens are not supported with a schema or a forced call");
    if (wanted && ok && (ok = (order->allowed = allocate(2, vocabulary)))) {
        memset(order->allowed, listed.count == 0, vocabulary);
        for (size_t i = 0; i < listed.count; i++)
            order->allowed[listed.ids[i]] = true;
        order->allowed_early = memcpy(order->allowed + vocabulary, order->allowed, vocabulary);
        for (size_t i = 0; i < order->stops.count; i++)
            if ((size_t)order->stops.ids[i] < vocabulary)
                order->allowed_early[order->stops.ids[i]] = false;
    }
    tokens_free(&listed);
    return ok;
}

static bool ignore_piece(void *context, const struct output_delta *piece)
{
    (void)context, (void)piece;
    return true;
}

/* All that a reply's form can be refused for shows here, before the request waits its turn. */
bool order_finish(struct order *order, struct server *server)
{
    order->alternatives = order->alternatives == SIZE_MAX ? 0 : order->alternatives;
    order->scored |= order->alternatives > 0;
    order->form.prompt = &order->text;
    order->form.streams_calls = order->streams;
    struct reply_parser *trial = reply_parser_create(&order->form, ignore_piece, NULL);
    bool ok = trial && reply_grammar(&order->form, &order->grammar) &&
              (!order->grammar || (order->lexicon = server_lexicon(server))) &&
              read_stop_tokens(order, server->language) && make_masks(order, server->language->vocabulary);
    reply_parser_free(trial);
    return ok;
}

bool order_encode_prompt(struct order *order, const struct text_processor *language, const char *text, size_t size,
                         enum text_form form, struct tokens *tokens)
{
    bool whole;
    if (!language_encode_prompt(language, text, size, form, order->context, tokens, &whole))
        return false;
    order->cut_short |= !whole;
    return true;
}

bool order_make_prompts(struct order *order, size_t count)
{
    order->prompt_count = (order->prompts = allocate(count, sizeof *order->prompts)) ? count : 0;
    return order->prompts;
}

void order_free(struct order *order)
{
    for (size_t i = 0; i < order->prompt_count; i++)
        tokens_free(&order->prompts[i]);
    deallocate(order->prompts);
    deallocate(order->biases);
    tokens_free(&order->sampling.spared);
    tokens_free(&order->conclusion);
    tokens_free(&order->stops);
    deallocate(order->allowed);
    json_decref(order->custom_tools);
    buffer_free(&order->text);
    grammar_free(order->grammar);
    json_decref(order->echoes);
    json_decref(order->body);
}
