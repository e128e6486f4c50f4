/* Ollama's chat and generate. A request is rewritten as a chat's, or if it is `raw` as a completion's. */
#include <time.h>

#include "base/json_fields.h"
#include "base/system.h"
#include "server/response.h"
#include "server/status.h"
#include "server/tools.h"

static const struct api_adapter RAW_ADAPTER;

json_t *ollama_error(int status, const char *code, const char *message)
{
    (void)status;
    (void)code;
    return json_pack("{s:o}", "error", json_of_text(message));
}

static bool is_chat(const struct response *response)
{
    return response->adapter == &OLLAMA_CHAT_ADAPTER;
}

/* The others, such as `num_ctx`, concern loading, which the server's flags have settled. */
static bool rewrite_options(json_t *body)
{
    static const char *const sampling[] = {
        "temperature",      "top_k",     "top_p", "min_p",    "seed", "repeat_penalty",   "repeat_last_n",
        "presence_penalty", "typical_p", "tfs_z", "mirostat", "stop", "frequency_penalty"};
    const json_t *options = json_member(body, "options");
    json_t *limit = json_member(options, "num_predict");
    if (!field_is(body, "options", JSON_OBJECT))
        return false;
    for (size_t i = 0; i < COUNT_OF(sampling); i++)
        field_set(body, sampling[i], json_incref(json_member(options, sampling[i])));
    if (limit && !json_is_integer(limit))
        return failure("options.num_predict must be a whole number");
    if (limit)
        field_set(body, "max_tokens", json_integer_value(limit) > 0 ? json_incref(limit) : json_integer(-1));
    return true;
}

static bool rewrite_format(json_t *body)
{
    json_t *format = json_member(body, "format");
    if (json_is_object(format))
        field_set(body, "response_format", json_pack("{s:s, s:O}", "type", "json_schema", "schema", format));
    else if (json_text_is(body, "format", "json"))
        field_set(body, "response_format", json_pack("{s:s}", "type", "json_object"));
    else if (format && !json_text_is(body, "format", ""))
        return failure("format must be \"json\" or a JSON schema");
    return true;
}

static bool rewrite_shared_fields(json_t *body)
{
    if (!json_member(body, "stream"))
        field_set(body, "stream", json_true());
    field_set(body, "n", NULL);
    return rewrite_options(body) && rewrite_format(body);
}

/* A last message from the assistant is the start of its reply. */
static bool rewrite_chat(struct response *response, json_t *body)
{
    const json_t *messages = json_member(body, "messages"),
                 *last = json_array_get(messages, json_array_size(messages) - 1);
    if (json_text_is(last, "role", "assistant") && !json_array_size(json_member(last, "tool_calls")))
        field_set(body, "continue_final_message", json_true());
    return rewrite_shared_fields(body) && tools_normalize(body, response->custom_tools);
}

/* A completion's `logprobs` is the number of alternatives. */
static bool rewrite_raw(struct response *response, json_t *body)
{
    static const char *const templated[] = {"system", "images", NULL};
    json_t *alternatives = json_member(body, "top_logprobs");
    response->adapter = &RAW_ADAPTER;
    if (json_is_true(json_member(body, "logprobs")))
        field_set(body, "logprobs", alternatives ? json_incref(alternatives) : json_integer(0));
    return fields_unsupported(body, templated) || failure_within("raw");
}

static bool rewrite_generate(struct response *response, json_t *body)
{
    static const char *const unsupported[] = {"context", "template", NULL};
    bool raw = false;
    if (!fields_unsupported(body, unsupported) || !field_truth(body, "raw", &raw) ||
        !field_is(body, "prompt", JSON_STRING) || !field_is(body, "system", JSON_STRING) ||
        !field_is(body, "images", JSON_ARRAY) || !rewrite_shared_fields(body))
        return false;
    if (raw)
        return rewrite_raw(response, body);
    json_t *messages = json_new_array(), *system = json_member(body, "system");
    bool ok =
        (!json_string_length(system) ||
         list_add(messages, json_pack("{s:s, s:O}", "role", "system", "content", system))) &&
        list_add(messages, json_pack("{s:s, s:O*, s:O*}", "role", "user", "content",
                                     json_member(body, "prompt"), "images", json_member(body, "images")));
    field_set(body, "messages", messages);
    field_set(body, "tools", NULL);
    return ok;
}

/* Takes the three values. `calls` may be NULL, and either text is NULL after a failure. */
static json_t *envelope(const struct response *response, json_t *text, json_t *thinking, json_t *calls)
{
    json_t *thought = json_string_length(thinking) ? thinking : NULL;
    json_t *content = !thinking ? NULL
                      : is_chat(response)
                          ? json_pack("{s:{s:s, s:O, s:O*, s:O*}}", "message", "role", "assistant", "content",
                                      text, "thinking", thought, "tool_calls", calls)
                          : json_pack("{s:O, s:O*}", "response", text, "thinking", thought);
    json_t *reply = content ? json_pack("{s:o, s:o, s:b}", "model", status_ollama_name(response->model),
                                        "created_at", status_date(time(NULL)), "done", false)
                            : NULL;
    json_object_update_new(reply, content);
    json_decref(text);
    json_decref(thinking);
    json_decref(calls);
    return reply;
}

static json_t *empty_envelope(const struct response *response)
{
    return envelope(response, json_of_text(""), json_of_text(""), NULL);
}

/* Apps send a request without a prompt to have the model loaded. */
static json_t *answer_without_model(const struct response *response, const json_t *body)
{
    static const char *const inputs[] = {"messages", "prompt", "images"};
    for (size_t i = 0; i < COUNT_OF(inputs); i++) {
        const json_t *input = json_member(body, inputs[i]);
        if (json_is_array(input) ? json_array_size(input) : input && !json_text_is(body, inputs[i], ""))
            return NULL;
    }
    json_t *reply = empty_envelope(response);
    json_object_update_new(reply, json_pack("{s:b, s:s}", "done", true, "done_reason", "load"));
    return reply;
}

static json_t *json_of_call(const struct content_block *block, size_t index)
{
    return json_pack("{s:s+, s:{s:I, s:O, s:o}}", "id", "call_", block->key, "function", "index",
                     (json_int_t)index, "name", block->name, "arguments", block_arguments(block));
}

static json_t *with_new_logprobs(struct response *response, json_t *reply)
{
    struct choice_output *choice = response->choices;
    if (reply && choice->scores_sent < choice->logprobs.count)
        field_set(reply, "logprobs", new_logprobs(response, choice, LOGPROBS_ENTRIES));
    choice->scores_sent = choice->logprobs.count;
    return reply;
}

static json_int_t nanoseconds(double seconds)
{
    return (json_int_t)(seconds * 1e9);
}

static json_t *with_ending(struct response *response, json_t *reply)
{
    const struct choice_output *choice = response->choices;
    struct usage_counts usage = response_usage(response);
    json_int_t prefill = nanoseconds(choice->finish_info.first_token_seconds),
               decode = nanoseconds(choice->finish_info.decode_seconds);
    json_object_update_new(reply, json_pack("{s:b, s:s, s:I, s:i, s:I, s:I, s:I, s:I, s:I}", "done", true,
                                            "done_reason", choice->finish_info.cut_off ? "length" : "stop",
                                            "total_duration", prefill + decode, "load_duration", 0,
                                            "prompt_eval_count", usage.prompt, "prompt_eval_cached_count",
                                            usage.cached, "prompt_eval_duration", prefill, "eval_count",
                                            usage.generated, "eval_duration", decode));
    return with_new_logprobs(response, reply);
}

static json_t *whole(struct response *response)
{
    const struct choice_output *choice = response->choices;
    json_t *calls = choice->calls ? json_new_array() : NULL;
    for (size_t i = 0; i < choice->block_count; i++)
        if (choice->blocks[i].kind == YOKE_EVENT_TOOL_CALL)
            list_add(calls, json_of_call(&choice->blocks[i], json_array_size(calls)));
    return with_ending(response, envelope(response, joined_text(choice, YOKE_EVENT_TEXT),
                                          joined_text(choice, YOKE_EVENT_REASONING), calls));
}

/* A call is sent whole, since its arguments are an object. */
static json_t *json_of_change(struct response *response, struct choice_output *choice)
{
    struct content_block *block = last_block(choice);
    if (block->kind == YOKE_EVENT_TEXT)
        return envelope(response, take_new_text(choice), json_of_text(""), NULL);
    if (block->kind == YOKE_EVENT_REASONING)
        return envelope(response, json_of_text(""), take_new_text(choice), NULL);
    return envelope(response, json_of_text(""), json_of_text(""),
                    block->unfinished ? NULL : json_pack("[o]", json_of_call(block, choice->calls - 1)));
}

static void emit(struct response *response, enum stream_event event_kind, struct choice_output *choice)
{
    if (event_kind == STREAM_EVENT_BLOCK_GROWS)
        response_send(response, with_new_logprobs(response, json_of_change(response, choice)));
    if (event_kind == STREAM_EVENT_SILENCE)
        response_send(response, empty_envelope(response));
    if (event_kind == STREAM_EVENT_END)
        response_send(response, with_ending(response, empty_envelope(response)));
    if (event_kind == STREAM_EVENT_FAILURE)
        response_send(response, ollama_error(response->status, NULL, error_message()));
}

const struct api_adapter OLLAMA_CHAT_ADAPTER = {FRAMING_NDJSON,
                                                YOKE_CHAT,
                                                rewrite_chat,
                                                whole,
                                                emit,
                                                ollama_error,
                                                .answer_without_model = answer_without_model,
                                                .waiting_event = empty_envelope};
const struct api_adapter OLLAMA_GENERATE_ADAPTER = {FRAMING_NDJSON,
                                                    YOKE_CHAT,
                                                    rewrite_generate,
                                                    whole,
                                                    emit,
                                                    ollama_error,
                                                    .answer_without_model = answer_without_model,
                                                    .waiting_event = empty_envelope};
static const struct api_adapter RAW_ADAPTER = {FRAMING_NDJSON, YOKE_COMPLETION, .whole = whole, emit,
                                               ollama_error};
