#include "server/chat_body.h"

#include <string.h>

#include "base/memory.h"
#include "server/content.h"
#include "server/tools.h"

/* The message builder's parts hold a medium within. */
static json_t *unwrapped(json_t *part)
{
    return json_member(part, "medium") ? json_member(part, "medium") : part;
}

static bool is_medium(json_t *part, const char *kind)
{
    const char *medium = content_medium(unwrapped(part));
    return medium && strcmp(medium, kind) == 0;
}

/* An image needs no blank line beside it. */
static bool separates_image(const json_t *content, size_t place)
{
    return json_member(json_array_get(content, place), "separator") &&
           (is_medium(json_array_get(content, place - 1), "image") ||
            is_medium(json_array_get(content, place + 1), "image"));
}

static json_t *text_of_part(json_t *part, bool is_assistants, const json_t *tools)
{
    json_t *text = content_text(unwrapped(part), is_assistants, tools);
    bool ends_itself = json_is_string(part) || json_text(part, "text") || part != unwrapped(part);
    json_t *result = !text         ? json_of_text("")
                     : ends_itself ? json_incref(text)
                                   : json_pack("s+", json_string_value(text), "\n");
    json_decref(text);
    return result;
}

/* A tool's result may be any JSON, and a template may know parts with reasoning. */
static void simplify_content(json_t *message, const json_t *tools, bool takes_images)
{
    json_t *content = json_member(message, "content");
    bool is_result = json_text_is(message, "role", "tool"),
         is_assistants = json_text_is(message, "role", "assistant");
    if (json_is_object(content) && json_text(content, "type") &&
        (!is_result || strstr(type_of(content, ""), "image")))
        field_set(message, "content", content = json_pack("[O]", content));
    takes_images &= !is_assistants;
    for (size_t i = 0; i < json_array_size(content); i++) {
        json_t *part = json_array_get(content, i);
        if (takes_images && is_medium(part, "image"))
            json_array_set_new(content, i, json_incref(unwrapped(part)));
        else if (takes_images && separates_image(content, i))
            json_array_set_new(content, i, json_of_text(""));
        else if (!json_text(part, "thinking") && (!is_result || json_text(unwrapped(part), "type")))
            json_array_set_new(content, i, text_of_part(part, is_assistants, tools));
    }
}

/* Ollama's clients list images beside the content, in bare base64. */
static void adopt_listed_images(json_t *message)
{
    const json_t *images = json_member(message, "images");
    json_t *content = json_member(message, "content");
    if (json_array_size(images) && !json_is_array(content))
        field_set(message, "content", content = json_pack("[O*]", content));
    for (size_t i = 0; i < json_array_size(images); i++) {
        json_t *image = json_array_get(images, i);
        bool bare = json_is_string(image) && !strchr(json_string_value(image), ':');
        json_array_insert_new(
            content, i, json_pack("{s:s, s:{s:O}}", "type", "image", "source", bare ? "data" : "url", image));
    }
}

/* In earlier messages they become a note, so that one refusal does not end a conversation. */
static bool refuse_audio_and_video(const json_t *message)
{
    const json_t *content = json_member(message, "content");
    for (size_t i = 0; json_text_is(message, "role", "user") && i < json_array_size(content); i++) {
        json_t *part = unwrapped(json_array_get(content, i));
        if (is_medium(part, "audio") || is_medium(part, "video"))
            return failure("the last message holds %s, as a part of the type %.40s, and %s is not supported",
                           content_medium(part), type_of(part, ""), content_medium(part));
    }
    return true;
}

static void simplify_message(json_t *message, const json_t *tools, bool takes_images)
{
    static const char *const media[] = {"audio", "image", "images", "video", "videos"};
    const json_t *calls = json_member(message, "tool_calls");
    adopt_listed_images(message);
    simplify_content(message, tools, takes_images);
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

bool chat_body_simplify(json_t *body, bool takes_images)
{
    const json_t *messages = json_member(body, "messages");
    if (!refuse_audio_and_video(json_array_get(messages, json_array_size(messages) - 1)))
        return false;
    for (size_t i = 0; i < json_array_size(messages); i++)
        simplify_message(json_array_get(messages, i), json_member(body, "tools"), takes_images);
    return true;
}
