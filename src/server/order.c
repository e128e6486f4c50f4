#include "server/order.h"

#include <math.h>
#include <sodium.h>
#include <stdlib.h>

#include "server/fields.h"
#include "server/service.h"

enum { LARGEST_COUNT = INT32_MAX, MOST_TOOLS = 1024 };

/* Of OpenAI, llama.cpp and vLLM. They would change the answer; any other unknown field is ignored. */
static const char *const UNSUPPORTED[] = {"audio",
                                          "functions",
                                          "function_call",
                                          "web_search_options",
                                          "suffix",
                                          "grammar",
                                          "json_schema",
                                          "mirostat",
                                          "dry_multiplier",
                                          "guided_json",
                                          "guided_regex",
                                          "guided_choice",
                                          "guided_grammar",
                                          "structured_outputs",
                                          "min_tokens",
                                          "use_beam_search",
                                          "stop_token_ids",
                                          "bad_words",
                                          "allowed_token_ids",
                                          "chat_template",
                                          NULL};

static bool check_model(const json_t *body)
{
    if (json_member(body, "adapters"))
        return failure("adapters is not supported: a request cannot load files");
    if (json_member(body, "draft_model") && !json_text_is(body, "draft_model", "default_model"))
        return failure("draft_model is not supported: a request cannot load files");
    return field_is(body, "model", JSON_STRING) && fields_unsupported(body, UNSUPPORTED);
}

static bool read_biases(struct order *order)
{
    json_t *biases = json_member(order->body, "logit_bias"), *bias;
    const char *key;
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
    *seed = json_integer_value(given);
    if (!given || json_integer_value(given) == -1)
        randombytes_buf(seed, sizeof *seed);
    return !given || json_is_integer(given) || failure("seed must be a whole number");
}

/* As in mlx-lm, XTC never rules out the end of a line or of the reply. */
static bool spare_endings(struct sampling *sampling, const struct language *language)
{
    return sampling->xtc_probability == 0 ||
           (language_encode(language, "\n", 1, false, &sampling->spared) &&
            tokens_append(&sampling->spared, language->stops.ids, language->stops.count));
}

static bool read_sampling(struct order *order, const struct server *server)
{
    const json_t *body = order->body;
    struct sampling *sampling = &order->sampling;
    *sampling = server->settings->sampling;
    size_t *recent = sampling->penalty_tokens;
    return field_real(body, "temperature", &sampling->temperature) &&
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
           read_biases(order) && sampling_check(sampling, server->language->vocabulary) &&
           spare_endings(sampling, server->language);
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

static bool read_format(struct order *order)
{
    json_t *format = json_member(order->body, "response_format"), *inner = json_member(format, "json_schema");
    const char *type = type_of(format, format ? "" : "text");
    if (strcmp(type, "text") == 0)
        return true;
    if (strcmp(type, "json_object") == 0 && !json_member(format, "schema"))
        field_set(format, "schema", json_pack("{s:s}", "type", "object"));
    else if (strcmp(type, "json_object") != 0 && strcmp(type, "json_schema") != 0)
        return failure("response_format must be an object whose type is text, json_object or json_schema");
    order->form.schema = json_member(inner ? inner : format, "schema");
    return order->form.schema || failure("response_format lacks json_schema.schema");
}

static bool read_common(struct order *order, const struct server *server)
{
    const json_t *body = order->body;
    order->max_tokens = server->settings->max_tokens;
    order->copies = 1;
    return check_model(body) && field_count(body, "max_tokens", -1, LARGEST_COUNT, &order->max_tokens) &&
           field_count(body, "max_completion_tokens", -1, LARGEST_COUNT, &order->max_tokens) &&
           field_count(body, "n", 1, MOST_CHOICES, &order->copies) &&
           field_truth(body, "stream", &order->streams) && field_is(body, "stream_options", JSON_OBJECT) &&
           field_truth(body, "ignore_eos", &order->endless) &&
           field_count(body, "top_logprobs", -1, MOST_ALTERNATIVES, &order->alternatives) &&
           read_sampling(order, server) && read_stops(order);
}

static bool ignore_piece(void *context, const struct piece *piece)
{
    (void)context, (void)piece;
    return true;
}

/* All that a reply's form can be refused for shows here, before the request waits its turn. */
static bool finish_form(struct order *order, struct server *server)
{
    order->alternatives = order->alternatives == SIZE_MAX ? 0 : order->alternatives;
    order->scored |= order->alternatives > 0;
    order->form.prompt = &order->text;
    struct reply_parser *trial = reply_parser_create(&order->form, ignore_piece, NULL);
    bool ok = trial && reply_grammar(&order->form, &order->grammar) &&
              (!order->grammar || (order->lexicon = server_lexicon(server)));
    reply_parser_free(trial);
    return ok;
}

static bool check_content(const json_t *content)
{
    for (size_t i = 0; i < json_array_size(content); i++) {
        const json_t *part = json_array_get(content, i);
        if (!json_text(part, "text"))
            return failure("content[%zu] is of type '%.40s' and has no text; only text is supported", i,
                           type_of(part, "none"));
    }
    return json_is_string(content) || json_is_array(content) ||
           failure("content must be a string or an array");
}

static bool check_message(const json_t *message)
{
    static const char *const roles[] = {"assistant", "system", "developer", "user", "tool"};
    size_t role = 0;
    while (role < COUNT_OF(roles) && !json_text_is(message, "role", roles[role]))
        role++;
    if (role == COUNT_OF(roles))
        return failure("role must be system, developer, user, assistant or tool");
    const json_t *content = json_member(message, "content");
    return ((role == 0 && !content) || check_content(content)) && field_is(message, "tool_calls", JSON_ARRAY);
}

static bool check_tool(const json_t *tool)
{
    const json_t *function = json_member(tool, "function");
    if (strcmp(type_of(tool, "function"), "function") != 0)
        return failure("tools of type '%.40s' are not supported, only functions", type_of(tool, ""));
    return field_needed(tool, "function", JSON_OBJECT) && field_needed(function, "name", JSON_STRING) &&
           field_is(function, "parameters", JSON_OBJECT);
}

static bool check_each(const json_t *body, const char *key, bool (*check)(const json_t *item))
{
    const json_t *items = json_member(body, key);
    for (size_t i = 0; i < json_array_size(items); i++)
        if (!check(json_array_get(items, i)))
            return failure_within("%s[%zu]", key, i);
    return field_is(body, key, JSON_ARRAY);
}

static bool settle_variables(struct order *order, const struct server *server)
{
    json_t *body = order->body;
    if (!field_is(body, "chat_template_kwargs", JSON_OBJECT) ||
        !field_is(body, "role_mapping", JSON_OBJECT) || !field_is(body, "reasoning_effort", JSON_STRING))
        return false;
    json_t *variables = json_deep_copy(server->settings->template_variables);
    if (json_text_is(body, "reasoning_effort", "none"))
        field_set(variables, "enable_thinking", json_false());
    if (json_member(body, "reasoning_effort"))
        field_set(variables, "reasoning_effort", NULL);
    if (json_member(body, "role_mapping"))
        json_object_set(variables, "role_mapping", json_member(body, "role_mapping"));
    if (order->form.schema) /* Muse's template tells the model of it */
        field_set(
            variables, "response_format",
            json_pack("{s:s, s:{s:O}}", "type", "json_schema", "json_schema", "schema", order->form.schema));
    json_object_update(variables, json_member(body, "chat_template_kwargs"));
    field_set(body, "chat_template_kwargs", variables);
    return true;
}

static bool make_prompts(struct order *order, size_t count)
{
    order->prompt_count = (order->prompts = allocate(count, sizeof *order->prompts)) ? count : 0;
    return order->prompts;
}

bool order_read_conversation(struct order *order, const struct server *server)
{
    json_t *body = order->body;
    const json_t *tools = json_member(body, "tools");
    if (json_array_size(tools) > MOST_TOOLS)
        return failure("there are %zu tools, but the limit is %d", json_array_size(tools), MOST_TOOLS);
    if (json_is_array(tools) && json_array_size(tools) == 0)
        field_set(body, "tools", NULL);
    return field_needed(body, "messages", JSON_ARRAY) && check_each(body, "messages", check_message) &&
           check_each(body, "tools", check_tool) && read_format(order) && settle_variables(order, server) &&
           conversation_render(server->language->chat, body, &order->text) && make_prompts(order, 1) &&
           language_encode(server->language, order->text.data, order->text.size, false, order->prompts);
}

static bool read_tool_choice(struct reply_form *form, const json_t *body)
{
    const json_t *choice = json_member(body, "tool_choice");
    bool parallel = true;
    if (!field_truth(body, "parallel_tool_calls", &parallel))
        return false;
    form->tools = json_member(body, "tools");
    form->single_call = !parallel;
    form->tool = json_text(json_member(choice, "function"), "name");
    if (form->tool || json_text_is(body, "tool_choice", "required"))
        form->choice = TOOLS_REQUIRED;
    else if (json_text_is(body, "tool_choice", "none"))
        form->choice = TOOLS_NONE;
    else if (choice && !json_text_is(body, "tool_choice", "auto"))
        return failure("tool_choice must be auto, none or required, or name a function");
    return form->choice != TOOLS_REQUIRED || form->tools ||
           failure("tool_choice asks for a call, but there are no tools");
}

bool order_read_chat(struct order *order, struct server *server)
{
    order->form.syntax = server->syntax;
    return read_common(order, server) && field_truth(order->body, "logprobs", &order->scored) &&
           order_read_conversation(order, server) && read_tool_choice(&order->form, order->body) &&
           finish_form(order, server);
}

static bool read_prompt(const json_t *prompt, const struct language *language, struct tokens *tokens)
{
    if (json_is_string(prompt))
        return language_encode(language, json_string_value(prompt), json_string_length(prompt), true, tokens);
    for (size_t i = 0; i < json_array_size(prompt); i++) {
        const json_t *item = json_array_get(prompt, i);
        int32_t id = (int32_t)json_integer_value(item);
        if (!json_is_integer(item) || (uint64_t)json_integer_value(item) >= language->vocabulary)
            return failure("prompt: item %zu is not a token id below %zu", i, language->vocabulary);
        if (!tokens_append(tokens, &id, 1))
            return false;
    }
    return json_is_array(prompt) ||
           failure("prompt is required, as a string, token ids, or an array of either");
}

static json_t *text_of_prompt(json_t *prompt, const struct language *language, const struct tokens *tokens)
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

static bool read_prompts(struct order *order, const struct language *language)
{
    json_t *given = json_member(order->body, "prompt"), *first = json_array_get(given, 0);
    bool several = json_is_string(first) || json_is_array(first), echo = false;
    size_t count = several ? json_array_size(given) : 1;
    if (count * order->copies > MOST_CHOICES)
        return failure("prompt and n come to %zu choices, but the limit is %d", count * order->copies,
                       MOST_CHOICES);
    bool ok = field_truth(order->body, "echo", &echo) && make_prompts(order, count);
    order->echoes = echo ? json_array() : NULL;
    for (size_t i = 0; ok && i < count; i++) {
        json_t *prompt = several ? json_array_get(given, i) : given;
        ok = read_prompt(prompt, language, &order->prompts[i]) &&
             (!echo || list_add(order->echoes, text_of_prompt(prompt, language, &order->prompts[i])));
    }
    return ok;
}

bool order_read_completion(struct order *order, struct server *server)
{
    const json_t *body = order->body, *logprobs = json_member(body, "logprobs");
    size_t best_of = 0;
    order->scored = logprobs && !json_is_false(logprobs);
    return read_common(order, server) && field_count(body, "best_of", 1, MOST_CHOICES, &best_of) &&
           (best_of <= order->copies || failure("best_of above n is not supported")) &&
           (json_is_boolean(logprobs) ||
            field_count(body, "logprobs", 0, MOST_ALTERNATIVES, &order->alternatives)) &&
           read_format(order) && read_prompts(order, server->language) && finish_form(order, server);
}

void order_free(struct order *order)
{
    for (size_t i = 0; i < order->prompt_count; i++)
        tokens_free(&order->prompts[i]);
    free(order->prompts);
    free(order->biases);
    tokens_free(&order->sampling.spared);
    buffer_free(&order->text);
    grammar_free(order->grammar);
    json_decref(order->echoes);
    json_decref(order->body);
}
