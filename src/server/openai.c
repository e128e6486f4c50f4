/* OpenAI's chat completions, and its older completions of plain text. */
#include "base/json_fields.h"
#include "server/response.h"
#include "server/tools.h"

json_t *openai_error(int status, const char *code, const char *message)
{
    const char *type = status == 401   ? "authentication_error"
                       : status == 403 ? "permission_error"
                       : status == 429 ? "rate_limit_error"
                       : status >= 500 ? "server_error"
                                       : "invalid_request_error";
    return json_pack("{s:{s:o, s:s, s:n, s:s?}}", "error", "message", json_of_text(message), "type", type,
                     "param", "code", code);
}

static bool is_chat(const struct response *response)
{
    return response->adapter == &CHAT_ADAPTER;
}

static json_t *json_of_usage(const struct response *response)
{
    struct usage_counts usage = response_usage(response);
    return json_pack("{s:I, s:I, s:I, s:{s:I}, s:{s:I}}", "prompt_tokens", usage.prompt, "completion_tokens",
                     usage.generated, "total_tokens", usage.prompt + usage.generated, "prompt_tokens_details",
                     "cached_tokens", usage.cached, "completion_tokens_details", "reasoning_tokens",
                     usage.reasoning);
}

/* Takes `choices`, and `usage`, which may be NULL. */
static json_t *envelope(const struct response *response, json_t *choices, json_t *usage)
{
    const char *object = !is_chat(response)       ? "text_completion"
                         : response->info->stream ? "chat.completion.chunk"
                                                  : "chat.completion";
    return json_pack("{s:s+, s:s, s:I, s:o, s:s, s:o, s:o*}", "id", is_chat(response) ? "chatcmpl-" : "cmpl-",
                     response->key, "object", object, "created", (json_int_t)response->created, "model",
                     json_of_text(response->model), "system_fingerprint", "yoke-" YOKE_VERSION, "choices",
                     choices, "usage", usage);
}

static const char *finish_reason(const struct choice_output *choice)
{
    return choice->finish_info.cut_off ? "length" : choice->calls ? "tool_calls" : "stop";
}

/* Completions have their logprobs in columns. mlx-lm gives the chat's form there too, so both are. */
static json_t *take_new_logprobs(struct response *response, struct choice_output *choice)
{
    static const char *const names[] = {[LOGPROBS_ENTRIES] = "content",
                                        [LOGPROBS_TOKENS] = "tokens",
                                        [LOGPROBS_VALUES] = "token_logprobs",
                                        [LOGPROBS_ALTERNATIVES] = "top_logprobs",
                                        [LOGPROBS_OFFSETS] = "text_offset"};
    json_t *lists = json_new_object();
    for (enum logprobs_list list = 0; list < (is_chat(response) ? 1 : COUNT_OF(names)); list++)
        field_set(lists, names[list], new_logprobs(response, choice, list));
    choice->scores_sent = choice->logprobs.count;
    return lists;
}

/* Takes `content`, which is a message, a change to one, or a text. */
static json_t *json_of_choice(struct response *response, struct choice_output *choice, json_t *content,
                              bool ended)
{
    const yoke_request_info *info = response->info;
    bool scored = info->logprobs && (!info->stream || choice->scores_sent < choice->logprobs.count);
    json_t *logprobs = scored ? take_new_logprobs(response, choice) : NULL;
    return json_pack("{s:I, s:o, s:o?, s:s?}", "index", (json_int_t)choice->index,
                     !is_chat(response) ? "text"
                     : info->stream     ? "delta"
                                        : "message",
                     content, "logprobs", logprobs, "finish_reason", ended ? finish_reason(choice) : NULL);
}

/* Takes `text`. Unless it `opens` the call, it has only that. */
static json_t *json_of_call(const struct content_block *block, json_t *text, bool opens)
{
    const char *type = block->is_custom ? "custom" : "function";
    return json_pack("{s:s+*, s:s*, s:{s:O*, s:o}}", "id", opens ? "call_" : NULL, block->key, "type",
                     opens ? type : NULL, type, "name", opens ? block->name : NULL,
                     block->is_custom ? "input" : "arguments", text);
}

/* Clients read one name or the other. Takes `text`. */
static json_t *with_reasoning(json_t *message, json_t *text)
{
    if (json_string_length(text))
        json_object_update_new(message,
                               json_pack("{s:O, s:O}", "reasoning", text, "reasoning_content", text));
    json_decref(text);
    return message;
}

static json_t *json_of_message(const struct choice_output *choice)
{
    json_t *calls = choice->calls ? json_new_array() : NULL, *text = joined_text(choice, YOKE_EVENT_TEXT);
    for (size_t i = 0; i < choice->block_count; i++)
        if (choice->blocks[i].kind == YOKE_EVENT_TOOL_CALL)
            list_add(calls, json_of_call(&choice->blocks[i], block_text(&choice->blocks[i]), true));
    json_t *message = json_pack("{s:s, s:O, s:o*}", "role", "assistant", "content",
                                calls && !json_string_length(text) ? json_null() : text, "tool_calls", calls);
    json_decref(text);
    return with_reasoning(message, joined_text(choice, YOKE_EVENT_REASONING));
}

static json_t *whole(struct response *response)
{
    json_t *choices = json_new_array();
    for (size_t i = 0; i < response->choice_count; i++) {
        struct choice_output *choice = &response->choices[i];
        json_t *content = is_chat(response) ? json_of_message(choice) : joined_text(choice, YOKE_EVENT_TEXT);
        list_add(choices, json_of_choice(response, choice, content, true));
    }
    return envelope(response, choices, json_of_usage(response));
}

static json_t *json_of_change(struct choice_output *choice)
{
    struct content_block *block = last_block(choice);
    if (block->kind == YOKE_EVENT_REASONING)
        return with_reasoning(json_new_object(), take_new_text(choice));
    if (block->kind == YOKE_EVENT_TEXT)
        return json_pack("{s:o}", "content", take_new_text(choice));
    json_t *call = json_of_call(block, take_new_text(choice), !block->announced);
    block->announced = true;
    field_set(call, "index", json_integer((json_int_t)choice->call_blocks - 1));
    return json_pack("{s:[o]}", "tool_calls", call);
}

static void send_choice(struct response *response, struct choice_output *choice, json_t *content, bool ended)
{
    response_send(
        response,
        envelope(response, json_pack("[o]", json_of_choice(response, choice, content, ended)), NULL));
}

static void emit(struct response *response, enum stream_event event_kind, struct choice_output *choice)
{
    bool chat = is_chat(response);
    for (size_t i = 0; event_kind == STREAM_EVENT_BEGIN && chat && i < response->choice_count; i++)
        send_choice(response, &response->choices[i],
                    json_pack("{s:s, s:s}", "role", "assistant", "content", ""), false);
    if (event_kind == STREAM_EVENT_BLOCK_GROWS)
        send_choice(response, choice, chat ? json_of_change(choice) : take_new_text(choice), false);
    if (event_kind == STREAM_EVENT_CHOICE_ENDS || event_kind == STREAM_EVENT_SILENCE)
        send_choice(response, choice, chat ? json_new_object() : json_of_text(""), choice->ended);
    if (event_kind == STREAM_EVENT_END && json_is_true(json_member(response->settings, "include_usage")))
        response_send(response, envelope(response, json_new_array(), json_of_usage(response)));
    if (event_kind == STREAM_EVENT_FAILURE)
        response_send(response, openai_error(response->status, NULL, error_message()));
    if (event_kind == STREAM_EVENT_END || event_kind == STREAM_EVENT_FAILURE)
        buffer_append_text(&response->output.text, "data: [DONE]\n\n");
}

static bool rewrite(struct response *response, json_t *body)
{
    response->settings =
        json_pack("{s:b}", "include_usage",
                  json_is_true(json_member(json_member(body, "stream_options"), "include_usage")));
    return !is_chat(response) || tools_normalize(body, response->custom_tools);
}

const struct api_adapter CHAT_ADAPTER = {FRAMING_SSE, YOKE_CHAT, rewrite, whole, emit, .error = openai_error};
const struct api_adapter COMPLETION_ADAPTER = {FRAMING_SSE, YOKE_COMPLETION,      rewrite, whole,
                                               emit,        .error = openai_error};
