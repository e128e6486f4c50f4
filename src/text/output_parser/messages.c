#include "text/output_parser/messages.h"

#include "base/json.h"
#include "base/memory.h"
#include "text/chat_request.h"
#include "text/output_parser/scan.h"
#include "text/output_parser/schema.h"
#include "text/output_parser/tool_prompt.h"

bool message_put(json_t *object, const char *key, json_t *value)
{
    return json_object_set_new(object, key, value) == 0 || failure("out of memory for a message's %s", key);
}

bool messages_push(json_t *array, json_t *value)
{
    return json_array_append_new(array, value) == 0 || failure("out of memory for the messages");
}

json_t *string_from(struct buffer *text)
{
    json_t *string = buffer_append(text, "", 0) ? json_of_bytes(text->data, text->size) : NULL;
    buffer_free(text);
    return string;
}

static bool tidy_role(json_t *message)
{
    static const char *const roles[][2] = {
        {"system", "system"}, {"developer", "system"}, {"user", "user"},   {"assistant", "assistant"},
        {"tool", "tool"},     {"function", "tool"},    {"ipython", "tool"}};
    for (size_t i = 0; i < COUNT_OF(roles); i++)
        if (json_text_is(message, "role", roles[i][0]))
            return message_put(message, "role", json_of_text(roles[i][1]));
    return failure("role must be system, developer, user, assistant or tool");
}

static bool append_string(struct buffer *text, const json_t *string)
{
    return json_is_string(string) &&
           buffer_append(text, json_string_value(string), json_string_length(string));
}

static bool append_part(const json_t *part, struct buffer *text, struct buffer *reasoning)
{
    return append_string(text, part) || append_string(text, json_member(part, "text")) ||
           append_string(text, json_member(part, "refusal")) ||
           append_string(reasoning, json_member(part, "thinking"));
}

static bool tidy_text(json_t *message)
{
    static const char *const fields[] = {"reasoning_content", "thinking", "reasoning"};
    struct buffer text = {0}, reasoning = {0};
    bool reasoned = false;
    for (size_t i = 0; i < COUNT_OF(fields); i++) {
        reasoned = reasoned || append_string(&reasoning, json_member(message, fields[i]));
        json_object_del(message, fields[i]);
    }
    const json_t *content = json_member(message, "content");
    bool ok = !content || json_is_array(content) || append_string(&text, content);
    for (size_t i = 0; ok && i < json_array_size(content); i++)
        ok = append_part(json_array_get(content, i), &text, &reasoning);
    if (json_text_is(message, "role", "tool") && !ok) { /* a result may be any JSON */
        buffer_truncate(&text, 0);
        tool_prompt_write_json(&text, content);
        ok = true;
    }
    ok = (ok || failure("content must be a string, or a list of text parts")) &&
         message_put(message, "content", string_from(&text)) &&
         (!reasoning.data || message_put(message, "reasoning_content", string_from(&reasoning)));
    buffer_free(&text);
    buffer_free(&reasoning);
    return ok;
}

/* Arguments that are no object go into one, since one bad call should not end a conversation. */
static json_t *arguments_object(json_t *arguments)
{
    struct span text = span_of_json(arguments);
    if (!arguments || (text.data && !trim_blanks(text).size))
        return json_new_object();
    json_t *value = text.data ? json_parse("arguments", text.data, text.size) : json_incref(arguments);
    if (json_is_object(value))
        return value;
    json_decref(value);
    return json_pack("{sO}", "arguments", arguments);
}

static bool tidy_calls(json_t *message)
{
    const json_t *calls = json_member(message, "tool_calls");
    if (calls && !json_is_array(calls))
        return failure("tool_calls must be an array");
    if (!json_array_size(calls)) {
        json_object_del(message, "tool_calls");
        return true;
    }
    json_t *copies = json_new_array();
    bool ok = true;
    for (size_t i = 0; ok && i < json_array_size(calls); i++) {
        const json_t *call = json_array_get(calls, i), *function = tool_function(call);
        ok = (json_text(function, "name") || failure("tool_calls[%zu] has no function's name", i)) &&
             messages_push(copies,
                           json_pack("{ss* ss s{sO so}}", "id", json_text(call, "id"), "type", "function",
                                     "function", "name", json_member(function, "name"), "arguments",
                                     arguments_object(json_member(function, "arguments"))));
    }
    return message_put(message, "tool_calls", copies) && ok;
}

bool messages_tidy(json_t *tidied, const json_t *messages)
{
    if (!chat_messages_check(messages))
        return false;
    for (size_t i = 0; i < json_array_size(messages); i++) {
        json_t *copy = json_copy(json_array_get(messages, i));
        if (!messages_push(tidied, copy) || !tidy_role(copy) || !tidy_text(copy) || !tidy_calls(copy))
            return failure_within("messages[%zu]", i);
    }
    return true;
}
