#include "engine/request_params.h"

#include <math.h>
#include <sodium.h>
#include <stdlib.h>

#include "base/json_fields.h"
#include "engine/engine.h"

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

static bool read_biases(struct request_params *params, size_t vocabulary)
{
    json_t *biases = json_member(params->body, "logit_bias"), *bias;
    const char *key;
    if (json_object_size(biases) > vocabulary)
        return failure("logit_bias has more entries than the vocabulary's %zu tokens", vocabulary);
    if (!field_is(params->body, "logit_bias", JSON_OBJECT) ||
        !(params->sampling.biases = params->biases =
              allocate(json_object_size(biases), sizeof *params->biases)))
        return false;
    json_object_foreach(biases, key, bias)
    {
        char *end;
        long long token = strtoll(key, &end, 10);
        if (*end || end == key || token < 0 || token > INT32_MAX || !json_is_number(bias) ||
            fabs(json_number_value(bias)) > 100)
            return failure("logit_bias must give token ids numbers from -100 to 100, unlike at '%.40s'", key);
        params->biases[params->sampling.bias_count++] =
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

static bool read_sampling(struct request_params *params, const struct engine *engine)
{
    const json_t *body = params->body;
    struct sampling *sampling = &params->sampling;
    *sampling = engine->settings.sampling;
    size_t *recent = sampling->penalty_tokens;
    params->drafts = SIZE_MAX;
    return field_count(body, "num_draft_tokens", 0, LARGEST_COUNT, &params->drafts) &&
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
           read_biases(params, engine->text_processor->vocabulary) &&
           sampling_check(sampling, engine->text_processor->vocabulary) &&
           text_processor_spare_endings(engine->text_processor, sampling);
}

static bool read_stops(struct request_params *params)
{
    json_t *stop = json_member(params->body, "stop");
    if (json_is_string(stop))
        field_set(params->body, "stop", json_pack("[O]", stop));
    const json_t *stops = params->form.stops = json_member(params->body, "stop");
    bool valid = !stops || json_is_array(stops);
    for (size_t i = 0; i < json_array_size(stops); i++)
        valid &= json_is_string(json_array_get(stops, i));
    return valid || failure("stop must be a string, or an array of strings");
}

bool params_read_format(struct request_params *params)
{
    json_t *format = json_member(params->body, "response_format"),
           *inner = json_member(format, "json_schema");
    const char *type = type_of(format, format ? "" : "text");
    if (strcmp(type, "text") == 0)
        return true;
    if (strcmp(type, "json_object") == 0 && !json_member(format, "schema"))
        field_set(format, "schema", json_pack("{s:s}", "type", "object"));
    else if (strcmp(type, "json_object") != 0 && strcmp(type, "json_schema") != 0)
        return failure("response_format must be an object whose type is text, json_object or json_schema");
    params->form.bare = json_is_true(json_member(format, "unquoted"));
    params->form.schema = json_member(inner ? inner : format, "schema");
    return params->form.schema || failure("response_format lacks json_schema.schema");
}

bool params_read_settings(struct request_params *params, const struct engine *engine)
{
    const json_t *body = params->body;
    params->max_tokens = engine->settings.max_tokens;
    params->copies = 1;
    return check_support(body) && field_count(body, "max_tokens", -1, LARGEST_COUNT, &params->max_tokens) &&
           field_count(body, "max_completion_tokens", -1, LARGEST_COUNT, &params->max_tokens) &&
           field_count(body, "n", 1, YOKE_MAX_CHOICES, &params->copies) &&
           field_truth(body, "stream", &params->streams) && field_is(body, "stream_options", JSON_OBJECT) &&
           field_truth(body, "ignore_eos", &params->endless) &&
           field_truth(body, "include_stop_str_in_output", &params->keeps_stop_string) &&
           field_count(body, "min_tokens", 0, LARGEST_COUNT, &params->min_tokens) &&
           field_count(body, "top_logprobs", -1, MOST_ALTERNATIVES, &params->alternatives) &&
           read_sampling(params, engine) && read_stops(params);
}

bool params_read_token_ids(const json_t *list, const char *name, size_t vocabulary, struct tokens *tokens)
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

static bool read_stop_tokens(struct request_params *params, const struct text_processor *text_processor)
{
    const json_t *given = json_member(params->body, "stop_token_ids");
    return (json_array_size(given) <= MOST_STOP_TOKENS ||
            failure("stop_token_ids has more than the limit of %d items", MOST_STOP_TOKENS)) &&
           params_read_token_ids(given, "stop_token_ids", text_processor->vocabulary, &params->stops) &&
           ((params->endless && !params->grammar) ||
            tokens_append(&params->stops, text_processor->stops.ids, text_processor->stops.count));
}

static bool make_masks(struct request_params *params, size_t vocabulary)
{
    struct tokens listed = {0};
    bool ok = params_read_token_ids(json_member(params->body, "allowed_token_ids"), "allowed_token_ids",
                                    vocabulary, &listed);
    bool wanted = ok && (listed.count || params->min_tokens);
    if (wanted && params->grammar)
        ok = failure("allowed_token_ids and min_tokens are not supported with a schema or a forced call");
    if (wanted && ok && (ok = (params->allowed = allocate(2, vocabulary)))) {
        memset(params->allowed, listed.count == 0, vocabulary);
        for (size_t i = 0; i < listed.count; i++)
            params->allowed[listed.ids[i]] = true;
        params->allowed_early = memcpy(params->allowed + vocabulary, params->allowed, vocabulary);
        for (size_t i = 0; i < params->stops.count; i++)
            if ((size_t)params->stops.ids[i] < vocabulary)
                params->allowed_early[params->stops.ids[i]] = false;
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
bool params_finish(struct request_params *params, struct engine *engine)
{
    params->alternatives = params->alternatives == SIZE_MAX ? 0 : params->alternatives;
    params->scored |= params->alternatives > 0;
    params->form.prompt = &params->text;
    params->form.streams_calls = params->streams;
    struct output_parser *trial = output_parser_create(&params->form, ignore_piece, NULL);
    bool ok = trial && reply_grammar(&params->form, &params->grammar) &&
              (!params->grammar || (params->token_trie = engine_token_trie(engine))) &&
              read_stop_tokens(params, engine->text_processor) &&
              make_masks(params, engine->text_processor->vocabulary);
    output_parser_free(trial);
    return ok;
}

bool params_encode_prompt(struct request_params *params, const struct text_processor *text_processor,
                          const char *text, size_t size, enum text_form form, struct tokens *tokens)
{
    bool whole;
    if (!text_processor_encode_prompt(text_processor, text, size, form, params->context, tokens, &whole))
        return false;
    params->cut_short |= !whole;
    return true;
}

bool params_make_prompts(struct request_params *params, size_t count)
{
    params->prompt_count = (params->prompts = allocate(count, sizeof *params->prompts)) ? count : 0;
    return params->prompts;
}

void params_free(struct request_params *params)
{
    for (size_t i = 0; i < params->prompt_count; i++)
        tokens_free(&params->prompts[i]);
    deallocate(params->prompts);
    deallocate(params->second_segments);
    image_spans_free(&params->images);
    deallocate(params->biases);
    tokens_free(&params->sampling.spared);
    tokens_free(&params->conclusion);
    tokens_free(&params->stops);
    deallocate(params->allowed);
    buffer_free(&params->text);
    grammar_free(params->grammar);
    json_decref(params->echoes);
    json_decref(params->body);
}
