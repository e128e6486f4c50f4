/* Anthropic's messages. A request is rewritten as a chat's, in place. */
#include <string.h>

#include "server/message_builder.h"
#include "server/response.h"
#include "server/tools.h"

static json_t *anthropic_error(int status, const char *code, const char *message)
{
    (void)code;
    const char *type = status == 401   ? "authentication_error"
                       : status == 403 ? "permission_error"
                       : status == 404 ? "not_found_error"
                       : status == 413 ? "request_too_large"
                       : status == 429 ? "rate_limit_error"
                       : status == 503 ? "overloaded_error"
                       : status >= 500 ? "api_error"
                                       : "invalid_request_error";
    return json_pack("{s:s, s:{s:s, s:o}}", "type", "error", "error", "type", type, "message",
                     json_of_text(message));
}

/* Claude Code starts its system prompt with a line that changes, and would defeat the prefix cache. */
static json_t *without_billing_line(json_t *text)
{
    static const char start[] = "x-anthropic-billing-header:";
    const char *line = json_string_value(text);
    if (!line || strncmp(line, start, strlen(start)) != 0)
        return text;
    size_t size = strcspn(line, "\n");
    size += strspn(line + size, "\n");
    json_t *rest =
        size < json_string_length(text) ? json_of_bytes(line + size, json_string_length(text) - size) : NULL;
    json_decref(text);
    return rest;
}

/* `continues` says whether the message has had text. */
static bool add_block(json_t *messages, const char *role, const json_t *block, const json_t *tools,
                      bool *continues)
{
    const char *type = type_of(block, "text");
    if (strcmp(type, "thinking") == 0)
        return builder_add_reasoning(messages, json_member(block, "thinking"));
    if (strcmp(type, "tool_use") == 0)
        return field_needed(block, "name", JSON_STRING) &&
               builder_add_call(messages, json_member(block, "id"), json_member(block, "name"),
                                json_member(block, "input"));
    if (strcmp(type, "tool_result") == 0)
        return builder_add_result(messages, json_member(block, "tool_use_id"), json_member(block, "content"),
                                  json_is_true(json_member(block, "is_error")), tools);
    json_t *text = content_part(block, strcmp(role, "assistant") == 0, tools);
    text = strcmp(role, "system") == 0 ? without_billing_line(text) : text;
    bool ok = !text || builder_add_text(messages, role, text, *continues);
    *continues |= text != NULL;
    json_decref(text);
    return ok;
}

static bool add_content(json_t *messages, const char *role, const json_t *content, const json_t *tools)
{
    bool continues = false;
    if (json_is_string(content))
        return add_block(messages, role, content, tools, &continues);
    for (size_t i = 0; i < json_array_size(content); i++)
        if (!add_block(messages, role, json_array_get(content, i), tools, &continues))
            return failure_within("content[%zu]", i);
    return json_array_size(content) || ((!content || json_is_array(content)) && strcmp(role, "user") != 0) ||
           builder_add_content(messages, role, content, tools);
}

static bool add_message(json_t *messages, const json_t *message, const json_t *tools)
{
    if (!json_text_is(message, "role", "user") && !json_text_is(message, "role", "assistant") &&
        !json_text_is(message, "role", "system"))
        return failure("role must be user, assistant or system");
    return add_content(messages, json_text(message, "role"), json_member(message, "content"), tools);
}

/* A last message from the assistant is the start of its reply. */
static bool rewrite_messages(json_t *body)
{
    json_t *given = json_member(body, "messages"), *system = json_member(body, "system"),
           *messages = json_new_array();
    bool ok = field_needed(body, "messages", JSON_ARRAY) &&
              (json_array_size(given) || failure("messages must hold at least one message")) &&
              (!system || add_content(messages, "system", system, NULL) || failure_within("system"));
    for (size_t i = 0; ok && i < json_array_size(given); i++)
        ok = add_message(messages, json_array_get(given, i), json_member(body, "tools")) ||
             failure_within("messages[%zu]", i);
    const json_t *last = json_array_get(messages, json_array_size(messages) - 1);
    if (json_text_is(last, "role", "assistant") && !json_member(last, "tool_calls"))
        field_set(body, "continue_final_message", json_true());
    field_set(body, "messages", messages);
    return ok;
}

/* Tools with a type of their own are hosted, or have a schema that only Anthropic's models know. */
static bool rewrite_tools(json_t *body)
{
    json_t *tools = json_member(body, "tools"), *choice = json_member(body, "tool_choice");
    for (size_t i = 0; i < json_array_size(tools); i++) {
        const json_t *tool = json_array_get(tools, i);
        if (strcmp(type_of(tool, "custom"), "custom") != 0) {
            if (json_text_is(choice, "name", json_text(tool, "name") ? json_text(tool, "name") : ""))
                field_set(choice, "type", json_of_text("auto"));
            continue;
        }
        if (!field_needed(tool, "input_schema", JSON_OBJECT))
            return failure_within("tools[%zu]", i);
        json_array_set_new(tools, i, tools_function(tool, "input_schema"));
    }
    if (!choice)
        return true;
    const char *type = type_of(choice, "");
    field_set(body, "parallel_tool_calls",
              json_boolean(!json_is_true(json_member(choice, "disable_parallel_tool_use"))));
    if (strcmp(type, "tool") == 0 && json_text(choice, "name"))
        field_set(body, "tool_choice", json_pack("{s:O}", "function", choice));
    else if (strcmp(type, "any") == 0 || strcmp(type, "auto") == 0 || strcmp(type, "none") == 0)
        field_set(body, "tool_choice", json_of_text(strcmp(type, "any") == 0 ? "required" : type));
    else
        return failure("tool_choice must have the type auto, any or none, or be a tool with a name");
    return true;
}

static bool rewrite_options(json_t *body)
{
    if (!field_is(body, "thinking", JSON_OBJECT) || !field_is(body, "output_config", JSON_OBJECT) ||
        !field_is(body, "stop_sequences", JSON_ARRAY) || !field_is(body, "chat_template_kwargs", JSON_OBJECT))
        return false;
    const json_t *output = json_member(body, "output_config");
    json_t *format = json_member(output, "format");
    field_set(body, "reasoning_effort", json_incref(json_member(output, "effort")));
    field_set(body, "response_format", json_incref(format ? format : json_member(body, "output_format")));
    field_set(body, "stop", json_incref(json_member(body, "stop_sequences")));
    field_set(body, "n", NULL);
    return true;
}

static bool rewrite(struct response *response, json_t *body)
{
    return (json_member(body, "max_tokens") || failure("max_tokens is required")) && rewrite_tools(body) &&
           tools_normalize(body, response->custom_tools) && rewrite_messages(body) && rewrite_options(body);
}

/* Unless it is `filled`, as a stream opens it. Nothing signs the reasoning, but clients insist on the member.
 */
static json_t *json_of_block(const struct content_block *block, bool filled)
{
    if (block->kind == YOKE_EVENT_TOOL_CALL)
        return json_pack("{s:s, s:s+, s:O, s:o}", "type", "tool_use", "id", "toolu_", block->key, "name",
                         block->name, "input", filled ? block_arguments(block) : json_new_object());
    json_t *text = filled ? block_text(block) : json_of_text("");
    return block->kind == YOKE_EVENT_TEXT
               ? json_pack("{s:s, s:o}", "type", "text", "text", text)
               : json_pack("{s:s, s:o, s:s}", "type", "thinking", "thinking", text, "signature", "");
}

/* Here the input is only what was not cached. */
static json_t *json_of_usage(const struct response *response)
{
    struct usage_counts usage = response_usage(response);
    return json_pack("{s:I, s:i, s:I, s:I}", "input_tokens", usage.prompt - usage.cached,
                     "cache_creation_input_tokens", 0, "cache_read_input_tokens", usage.cached,
                     "output_tokens", usage.generated);
}

static json_t *json_of_ending(const struct response *response)
{
    const struct choice_output *choice = response->choices;
    const char *reason = !response->ended              ? NULL
                         : choice->finish_info.cut_off ? "max_tokens"
                         : choice->finish_info.stop    ? "stop_sequence"
                         : choice->calls               ? "tool_use"
                                                       : "end_turn";
    return json_pack("{s:s?, s:O?}", "stop_reason", reason, "stop_sequence", choice->finish_info.stop);
}

static json_t *whole(struct response *response)
{
    json_t *content = json_new_array();
    for (size_t i = 0; i < response->choices->block_count; i++)
        list_add(content, json_of_block(&response->choices->blocks[i], true));
    json_t *message = json_pack("{s:s+, s:s, s:s, s:o, s:o, s:o}", "id", "msg_", response->key, "type",
                                "message", "role", "assistant", "model", json_of_text(response->model),
                                "content", content, "usage", json_of_usage(response));
    json_object_update_new(message, json_of_ending(response));
    return message;
}

static json_t *json_of_change(struct choice_output *choice)
{
    static const char *const forms[][2] = {[YOKE_EVENT_REASONING] = {"thinking_delta", "thinking"},
                                           [YOKE_EVENT_TEXT] = {"text_delta", "text"},
                                           [YOKE_EVENT_TOOL_CALL] = {"input_json_delta", "partial_json"}};
    const char *const *form = forms[last_block(choice)->kind];
    return json_pack("{s:s, s:o}", "type", form[0], form[1], take_new_text(choice));
}

static json_t *event_of(struct response *response, enum stream_event event_kind, struct choice_output *choice)
{
    json_int_t index = choice ? (json_int_t)choice->block_count - 1 : 0;
    switch (event_kind) {
    case STREAM_EVENT_BEGIN:
        return json_pack("{s:s, s:o}", "type", "message_start", "message", whole(response));
    case STREAM_EVENT_BLOCK_OPENS:
        return json_pack("{s:s, s:I, s:o}", "type", "content_block_start", "index", index, "content_block",
                         json_of_block(last_block(response->choices), false));
    case STREAM_EVENT_BLOCK_GROWS:
        return json_pack("{s:s, s:I, s:o}", "type", "content_block_delta", "index", index, "delta",
                         json_of_change(response->choices));
    case STREAM_EVENT_BLOCK_CLOSES:
        return json_pack("{s:s, s:I}", "type", "content_block_stop", "index", index);
    case STREAM_EVENT_CHOICE_ENDS:
        return json_pack("{s:s, s:o, s:o}", "type", "message_delta", "delta", json_of_ending(response),
                         "usage", json_of_usage(response));
    case STREAM_EVENT_END:
        return json_pack("{s:s}", "type", "message_stop");
    case STREAM_EVENT_SILENCE: /* Claude Code does not take a ping for a sign of life */
        return response->choices->block_count
                   ? event_of(response, STREAM_EVENT_BLOCK_GROWS, response->choices)
                   : json_pack("{s:s, s:o, s:{s:i}}", "type", "message_delta", "delta",
                               json_of_ending(response), "usage", "output_tokens", 0);
    default:
        return anthropic_error(response->status, NULL, error_message());
    }
}

static json_t *ping(const struct response *response)
{
    (void)response;
    return json_pack("{s:s}", "type", "ping");
}

static void emit(struct response *response, enum stream_event event_kind, struct choice_output *choice)
{
    if (event_kind == STREAM_EVENT_SILENCE)
        response_send(response, ping(response));
    response_send(response, event_of(response, event_kind, choice));
}

const struct api_adapter MESSAGES_ADAPTER = {
    FRAMING_NAMED_SSE, YOKE_CHAT, rewrite, whole, emit, .error = anthropic_error, .waiting_event = ping};
