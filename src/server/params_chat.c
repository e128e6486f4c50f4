/* The part of a request that is about a conversation. */
#include "server/content.h"
#include "server/service.h"
#include "server/tools.h"

/* A tool's result may be any JSON, and a template may know parts with reasoning. */
static void simplify_content(json_t *message, const json_t *tools)
{
    json_t *content = json_member(message, "content");
    bool is_result = json_text_is(message, "role", "tool"),
         is_assistants = json_text_is(message, "role", "assistant");
    if (json_is_object(content) && json_text(content, "type") &&
        (!is_result || strstr(type_of(content, ""), "image")))
        field_set(message, "content", content = json_pack("[O]", content));
    for (size_t i = 0; i < json_array_size(content); i++) {
        const json_t *part = json_array_get(content, i);
        if (json_text(part, "thinking") || (is_result && !json_text(part, "type")))
            continue;
        json_t *text = content_text(part, is_assistants, tools);
        bool is_text = json_is_string(part) || json_text(part, "text");
        json_array_set_new(content, i,
                           is_text ? json_incref(text)
                           : text  ? json_pack("s+", json_string_value(text), "\n")
                                   : json_of_text(""));
        json_decref(text);
    }
}

static void simplify_message(json_t *message, const json_t *tools)
{
    static const char *const media[] = {"audio", "image", "images", "video", "videos"};
    const json_t *calls = json_member(message, "tool_calls");
    simplify_content(message, tools);
    for (size_t i = 0; i < COUNT_OF(media); i++)
        json_object_del(message, media[i]);
    for (size_t i = 0; i < json_array_size(calls); i++) {
        const json_t *custom = json_member(json_array_get(calls, i), "custom");
        if (custom)
            field_set(json_array_get(calls, i), "function",
                      json_pack("{s:O*, s:{s:O*}}", "name", json_member(custom, "name"), "arguments",
                                CUSTOM_INPUT, json_member(custom, "input")));
    }
}

static bool settle_variables(struct params *params, const struct server *server)
{
    json_t *body = params->body;
    if (!field_is(body, "chat_template_kwargs", JSON_OBJECT) ||
        !field_is(body, "role_mapping", JSON_OBJECT) || !field_is(body, "reasoning_effort", JSON_STRING))
        return false;
    json_t *variables = json_deep_copy(server->settings->template_variables);
    if (json_member(body, "reasoning_effort"))
        field_set(variables, "reasoning_effort", NULL);
    if (json_member(body, "role_mapping"))
        json_object_set(variables, "role_mapping", json_member(body, "role_mapping"));
    if (params->form.schema && !params->form.bare) /* Muse's template tells the model of it */
        field_set(
            variables, "response_format",
            json_pack("{s:s, s:{s:O}}", "type", "json_schema", "json_schema", "schema", params->form.schema));
    json_object_update(variables, json_member(body, "chat_template_kwargs"));
    if (!json_member(variables, "thinking")) /* DeepSeek's name for it */
        field_set(variables, "thinking", json_incref(json_member(variables, "enable_thinking")));
    field_set(body, "chat_template_kwargs", variables);
    return true;
}

/* Each template knows only some efforts, and clients send whichever they like. One that is refused gives way
 * to the nearest that is not, the higher of two. */
static bool render(struct params *params, const struct chat_template *chat)
{
    static const char *const efforts[] = {"none", "minimal", "low", "medium", "high", "xhigh", "max"};
    if (conversation_render(chat, params->body, &params->text))
        return true;
    char refusal[ERROR_CAPACITY];
    error_copy(refusal);
    size_t wanted = 0;
    while (wanted < COUNT_OF(efforts) && !json_text_is(params->body, "reasoning_effort", efforts[wanted]))
        wanted++;
    for (size_t turn = 2; wanted < COUNT_OF(efforts) && turn < 2 * COUNT_OF(efforts); turn++) {
        size_t other = turn % 2 ? wanted - turn / 2 : wanted + turn / 2;
        if (other == 0 || other >= COUNT_OF(efforts))
            continue;
        field_set(params->body, "reasoning_effort", json_of_text(efforts[other]));
        if (conversation_render(chat, params->body, &params->text))
            return true;
    }
    return failure("%s", refusal);
}

bool params_read_conversation(struct params *params, const struct server *server)
{
    json_t *body = params->body;
    if (!tools_normalize(params) || !field_needed(body, "messages", JSON_ARRAY) ||
        !params_read_format(params) || !settle_variables(params, server))
        return false;
    json_t *tools = json_incref(json_member(body, "tools"));
    for (size_t i = 0; i < json_array_size(json_member(body, "messages")); i++)
        simplify_message(json_array_get(json_member(body, "messages"), i), tools);
    field_set(body, "tools", tools_for_prompt(tools));
    bool rendered = render(params, server->text_processor->chat);
    field_set(body, "tools", tools);
    return rendered && params_make_prompts(params, 1) &&
           params_encode_prompt(params, server->text_processor, params->text.data, params->text.size,
                                TEXT_RENDERED, params->prompts);
}

static bool read_budget(struct params *params, const struct text_processor *text_processor)
{
    const char *end = tool_format_reasoning_end(params->form.tool_format);
    return !json_member(params->body, "thinking_token_budget") ||
           (field_count(params->body, "thinking_token_budget", -1, INT32_MAX, &params->reasoning_budget) &&
            text_processor_encode(text_processor, end, strlen(end), TEXT_FRAGMENT, &params->conclusion));
}

bool params_read_chat(struct params *params, struct server *server)
{
    params->form.tool_format = server->tool_format;
    return params_read_settings(params, server) && field_truth(params->body, "logprobs", &params->scored) &&
           params_read_conversation(params, server) && tools_read_choice(params) &&
           read_budget(params, server->text_processor) && params_finish(params, server);
}
