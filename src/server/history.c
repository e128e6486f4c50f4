#include "server/history.h"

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

/* Content becomes a list of parts once it has two. Only the assistant's were written as one text. */
static bool extend(json_t *message, json_t *text)
{
    json_t *content = json_member(message, "content");
    if (json_is_string(content) && json_string_length(content) == 0)
        return json_object_set(message, "content", text) == 0 || failure("out of memory");
    if (json_is_string(content))
        field_set(message, "content", json_pack("[{s:O}]", "text", content));
    json_t *parts = json_member(message, "content");
    return (json_text_is(message, "role", "assistant") ||
            list_add(parts, json_pack("{s:s}", "text", "\n\n"))) &&
           list_add(parts, json_pack("{s:O}", "text", text));
}

bool history_add_text(json_t *messages, const char *role, json_t *text, bool continues)
{
    return extend(message_of(messages, role, continues || strcmp(role, "assistant") == 0), text);
}

/* Reasoning that follows anything starts another turn. */
bool history_add_reasoning(json_t *messages, json_t *text)
{
    return json_string_length(text) == 0 ||
           json_object_set(message_of(messages, "assistant", false), "reasoning_content", text) == 0 ||
           failure("out of memory");
}

bool history_add_call(json_t *messages, json_t *id, json_t *name, json_t *arguments)
{
    json_t *message = message_of(messages, "assistant", true);
    if (!json_member(message, "tool_calls"))
        field_set(message, "tool_calls", json_new_array());
    return list_add(json_member(message, "tool_calls"),
                    json_pack("{s:O, s:s, s:{s:O, s:O}}", "id", id, "type", "function", "function", "name",
                              name, "arguments", arguments));
}

bool check_text_part(const json_t *part)
{
    return json_text(part, "text") ||
           failure("a part of type '%.40s' has no text; only text is supported", type_of(part, "none"));
}

bool history_add_result(json_t *messages, json_t *id, json_t *output, bool failed)
{
    if (output && !json_is_string(output) && !json_is_array(output))
        return failure("a tool's result must be a string or an array");
    json_t *message = message_of(messages, "tool", false), *warning = json_of_text("Error:");
    bool ok = (json_object_set(message, "tool_call_id", id) == 0 || failure("out of memory")) &&
              (!failed || extend(message, warning)) && (!json_is_string(output) || extend(message, output));
    for (size_t i = 0; ok && i < json_array_size(output); i++)
        ok = check_text_part(json_array_get(output, i)) &&
             extend(message, json_member(json_array_get(output, i), "text"));
    json_decref(warning);
    return ok;
}

json_t *function_of(const json_t *tool, const char *parameters)
{
    return json_pack("{s:s, s:{s:O*, s:O*, s:O*, s:O*}}", "type", "function", "function", "name",
                     json_member(tool, "name"), "description", json_member(tool, "description"), "parameters",
                     json_member(tool, parameters), "strict", json_member(tool, "strict"));
}
