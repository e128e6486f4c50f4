/* The part of an order that is about a conversation. */
#include "server/fields.h"
#include "server/service.h"

enum { MOST_TOOLS = 1024 };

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
    if (!json_member(variables, "thinking")) /* DeepSeek's name for it */
        field_set(variables, "thinking", json_incref(json_member(variables, "enable_thinking")));
    field_set(body, "chat_template_kwargs", variables);
    return true;
}

/* Each template knows only some efforts, and clients send whichever they like. One that is refused gives way
 * to the nearest that is not, the higher of two. */
static bool render(struct order *order, const struct chat_template *chat)
{
    static const char *const efforts[] = {"none", "minimal", "low", "medium", "high", "xhigh", "max"};
    if (conversation_render(chat, order->body, &order->text))
        return true;
    char refusal[ERROR_CAPACITY];
    error_copy(refusal);
    size_t wanted = 0;
    while (wanted < COUNT_OF(efforts) && !json_text_is(order->body, "reasoning_effort", efforts[wanted]))
        wanted++;
    for (size_t turn = 2; wanted < COUNT_OF(efforts) && turn < 2 * COUNT_OF(efforts); turn++) {
        size_t other = turn % 2 ? wanted - turn / 2 : wanted + turn / 2;
        if (other == 0 || other >= COUNT_OF(efforts))
            continue;
        field_set(order->body, "reasoning_effort", json_of_text(efforts[other]));
        if (conversation_render(chat, order->body, &order->text))
            return true;
    }
    return failure("%s", refusal);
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
           check_each(body, "tools", check_tool) && order_read_format(order) &&
           settle_variables(order, server) && render(order, server->language->chat) &&
           order_make_prompts(order, 1) &&
           order_encode_prompt(order, server->language, order->text.data, order->text.size, TEXT_RENDERED,
                               order->prompts);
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

static bool read_budget(struct order *order, const struct language *language)
{
    const json_t *thinking = json_member(order->body, "thinking");
    const char *end = syntax_reasoning_end(order->form.syntax);
    return !json_member(thinking, "budget_tokens") ||
           (field_count(thinking, "budget_tokens", 0, INT32_MAX, &order->reasoning_budget) &&
            language_encode(language, end, strlen(end), TEXT_FRAGMENT, &order->conclusion));
}

bool order_read_chat(struct order *order, struct server *server)
{
    order->form.syntax = server->syntax;
    return order_read_settings(order, server) && field_truth(order->body, "logprobs", &order->scored) &&
           order_read_conversation(order, server) && read_tool_choice(&order->form, order->body) &&
           read_budget(order, server->language) && order_finish(order, server);
}
