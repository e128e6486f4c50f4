#include "server/chat_body.h"

#include <string.h>

#include "base/memory.h"
#include "server/content.h"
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

void chat_body_simplify(json_t *body)
{
    const json_t *messages = json_member(body, "messages");
    for (size_t i = 0; i < json_array_size(messages); i++)
        simplify_message(json_array_get(messages, i), json_member(body, "tools"));
}
