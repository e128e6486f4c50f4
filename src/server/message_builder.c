#include "server/message_builder.h"

#include <string.h>

/* The last message if it has this role and may go on, or else a new one. */
static json_t *message_of(json_t *messages, const char *role, bool continues)
{
    json_t *last = json_array_get(messages, json_array_size(messages) - 1);
    if (continues && json_text_is(last, "role", role))
        return last;
    return list_add(messages, json_pack("{s:s, s:s}", "role", role, "content", ""))
               ? json_array_get(messages, json_array_size(messages) - 1)
               : NULL;
}

/* Takes what content_part gives. Content becomes a list of parts once it has two, or a medium. Only the
 * assistant's were written as one text. */
static bool extend(json_t *message, json_t *text)
{
    json_t *content = json_member(message, "content");
    if (json_is_string(content) && json_string_length(content) == 0)
        return json_object_set_new(message, "content", json_pack(json_is_object(text) ? "[O]" : "O", text)) ==
                   0 ||
               failure("out of memory");
    if (json_is_string(content))
        field_set(message, "content", json_pack("[{s:O}]", "text", content));
    json_t *parts = json_member(message, "content");
    return (json_text_is(message, "role", "assistant") ||
            list_add(parts, json_pack("{s:s, s:b}", "text", "\n\n", "separator", true))) &&
           list_add(parts, json_is_object(text) ? json_incref(text) : json_pack("{s:O}", "text", text));
}

bool builder_add_text(json_t *messages, const char *role, json_t *text, bool continues)
{
    return extend(message_of(messages, role, continues || strcmp(role, "assistant") == 0), text);
}

/* Reasoning that follows anything starts another turn. */
bool builder_add_reasoning(json_t *messages, json_t *text)
{
    return json_string_length(text) == 0 ||
           json_object_set(message_of(messages, "assistant", false), "reasoning_content", text) == 0 ||
           failure("out of memory");
}

bool builder_add_call(json_t *messages, json_t *id, json_t *name, json_t *arguments)
{
    json_t *message = message_of(messages, "assistant", true);
    if (!json_member(message, "tool_calls"))
        field_set(message, "tool_calls", json_new_array());
    return list_add(json_member(message, "tool_calls"),
                    json_pack("{s:O*, s:s, s:{s:O, s:O*}}", "id", id, "type", "function", "function", "name",
                              name, "arguments", arguments));
}

static bool extend_by_content(json_t *message, const json_t *content, const json_t *tools)
{
    bool ok = message || failure("out of memory");
    size_t count = json_is_array(content) ? json_array_size(content) : content != NULL;
    for (size_t i = 0; ok && i < count; i++) {
        json_t *text = content_part(json_is_array(content) ? json_array_get(content, i) : content,
                                    json_text_is(message, "role", "assistant"), tools);
        ok = !text || extend(message, text);
        json_decref(text);
    }
    return ok;
}

bool builder_add_content(json_t *messages, const char *role, const json_t *content, const json_t *tools)
{
    if (content && !json_is_string(content) && !json_is_array(content))
        return failure("content must be a string or an array");
    return extend_by_content(message_of(messages, role, strcmp(role, "assistant") == 0), content, tools);
}

bool builder_add_result(json_t *messages, json_t *id, const json_t *output, bool failed, const json_t *tools)
{
    json_t *message = message_of(messages, "tool", false), *warning = json_of_text("Error:");
    field_set(message, "tool_call_id", json_incref(id));
    bool ok = (!failed || extend(message, warning)) && extend_by_content(message, output, tools);
    json_decref(warning);
    return ok;
}
