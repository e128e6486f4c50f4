#include "text/chat_request.h"

#include <string.h>

#include "base/json.h"
#include "base/memory.h"
#include "text/chat.h"
#include "text/jinja/jinja.h"

/* Added to a continued message, to find its end in the prompt. Its space shows whether the template
 * trims. Templates can see it, so it is the one that transformers adds. */
static const char end_mark[] = "CONTINUE_FINAL_MESSAGE_TAG ";

/* Clients and templates use all three. The first that is present counts. */
static const char *const reasoning_fields[] = {"reasoning_content", "thinking", "reasoning"};

/* Both take over `value`, which is NULL if it could not be made. */
static bool put(json_t *object, const char *key, json_t *value)
{
    return json_object_set_new(object, key, value) == 0 || failure("out of memory for the request's %s", key);
}

static bool push(json_t *array, json_t *value)
{
    return json_array_append_new(array, value) == 0 || failure("out of memory for the request's messages");
}

static bool put_members(json_t *object, const json_t *members, bool with_nulls)
{
    for (json_entry *entry = json_first(members); entry; entry = json_next(entry)) {
        json_t *value = json_value(entry);
        if ((with_nulls || !json_is_null(value)) && !put(object, json_key(entry), json_incref(value)))
            return false;
    }
    return true;
}

/* The member or type by which a message or a part of its content holds media, or NULL. */
static const char *find_media(const json_t *holder)
{
    static const char *const names[] = {"image",  "images",    "image_url",   "input_image",
                                        "audio",  "audio_url", "input_audio", "video",
                                        "videos", "video_url", "input_video"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        const json_t *member = json_member(holder, names[i]);
        bool present = member && !(json_is_array(member) && json_array_size(member) == 0);
        if (present || json_text_is(holder, "type", names[i]))
            return names[i];
    }
    const json_t *content = json_member(holder, "content"); /* a tool's result is a part with parts */
    const char *found = json_is_object(content) && json_member(content, "type") ? find_media(content) : NULL;
    for (size_t i = 0; !found && i < json_array_size(content); i++)
        found = find_media(json_array_get(content, i));
    return found;
}

static const char *reasoning_field(const json_t *message)
{
    for (size_t i = 0; i < COUNT_OF(reasoning_fields); i++)
        if (json_member(message, reasoning_fields[i]))
            return reasoning_fields[i];
    return NULL;
}

/* Adds a copy without null members, and with its reasoning under the names that templates read. */
static bool add_message(json_t *messages, const json_t *message, bool null_content)
{
    size_t index = json_array_size(messages);
    const char *field = reasoning_field(message);
    if (!push(messages, json_new_object()))
        return false;
    json_t *copy = json_array_get(messages, index), *reasoning = field ? json_member(message, field) : NULL;
    return (!reasoning || put(copy, "thinking", json_incref(reasoning))) &&
           put_members(copy, message, false) &&
           (!null_content || json_member(message, "content") || put(copy, "content", json_null())) &&
           (!reasoning || put(copy, "reasoning_content", json_incref(reasoning)));
}

static bool check_objects(const char *name, const json_t *array)
{
    if (array && !json_is_array(array))
        return failure("%s must be an array", name);
    for (size_t i = 0; i < json_array_size(array); i++)
        if (!json_is_object(json_array_get(array, i)))
            return failure("%s[%zu] must be an object", name, i);
    return true;
}

bool chat_messages_check(const json_t *messages)
{
    if (!check_objects("messages", messages))
        return false;
    if (json_array_size(messages) == 0)
        return failure("messages must hold at least one message");
    for (size_t i = 0; i < json_array_size(messages); i++) {
        const char *media = find_media(json_array_get(messages, i));
        if (media)
            return failure(
                strstr(media, "image")
                    ? "messages[%zu] holds '%s', but images are taken only as parts of a request's content"
                    : "messages[%zu] holds '%s': audio and video are not supported",
                i, media);
    }
    return true;
}

static bool read_messages(json_t *variables, const json_t *messages, bool null_content)
{
    bool ok = chat_messages_check(messages) && put(variables, "messages", json_new_array());
    for (size_t i = 0; ok && i < json_array_size(messages); i++)
        ok = add_message(json_member(variables, "messages"), json_array_get(messages, i), null_content);
    return ok;
}

static bool read_objects(json_t *variables, const json_t *body, const char *name)
{
    json_t *array = json_member(body, name);
    return check_objects(name, array) && put(variables, name, array ? json_incref(array) : json_null());
}

static bool read_options(json_t *variables, const json_t *body)
{
    static const char *const reserved[] = {
        "messages", "tools", "documents", "add_generation_prompt", "continue_final_message", "chat_template"};
    json_t *options = json_member(body, "chat_template_kwargs"),
           *effort = json_member(body, "reasoning_effort");
    if (options && !json_is_object(options))
        return failure("chat_template_kwargs must be an object");
    for (size_t i = 0; i < COUNT_OF(reserved); i++)
        if (json_get(options, reserved[i]))
            return failure("chat_template_kwargs cannot set '%s'", reserved[i]);
    return (!effort || put(variables, "reasoning_effort", json_incref(effort))) &&
           put_members(variables, options, true);
}

static bool add_end_mark(json_t *holder, const char *key)
{
    const json_t *string = json_member(holder, key);
    struct buffer text = {0};
    buffer_append(&text, json_string_value(string), json_string_length(string));
    bool ok = buffer_append_text(&text, end_mark) && put(holder, key, json_of_bytes(text.data, text.size));
    buffer_free(&text);
    return ok;
}

/* Marks the last part that has text. The parts belong to the caller, so it works on a copy. */
static bool mark_last_part(struct chat_request *request, json_t *message, const json_t *parts)
{
    for (size_t i = json_array_size(parts); i-- > 0;) {
        if (json_text(json_array_get(parts, i), "text")) {
            request->continued = json_member(json_array_get(parts, i), "text");
            return put(message, request->field, json_deep_copy(parts)) &&
                   add_end_mark(json_array_get(json_member(message, request->field), i), "text");
        }
    }
    return failure("continue_final_message is set, but the last message has no text in '%s'", request->field);
}

static bool mark_continued(struct chat_request *request)
{
    const json_t *messages = json_member(request->variables, "messages");
    json_t *last = json_array_get(messages, json_array_size(messages) - 1);
    const json_t *value = json_member(last, request->field); /* the caller's body keeps it alive */
    if (!json_is_string(value))
        return mark_last_part(request, last, value);
    request->continued = value;
    bool reasoning = false, ok = true;
    for (size_t i = 0; i < COUNT_OF(reasoning_fields); i++)
        reasoning |= strcmp(request->field, reasoning_fields[i]) == 0;
    for (size_t i = 0; ok && reasoning && i < COUNT_OF(reasoning_fields); i++)
        if (json_equal(json_member(last, reasoning_fields[i]), value))
            ok = add_end_mark(last, reasoning_fields[i]);
    return reasoning ? ok : add_end_mark(last, request->field);
}

static bool read_ending(struct chat_request *request, const json_t *body)
{
    const json_t *prompt = json_member(body, "add_generation_prompt");
    const json_t *continuing = json_member(body, "continue_final_message");
    if (prompt && !json_is_boolean(prompt))
        return failure("add_generation_prompt must be true or false");
    if (continuing && !json_is_boolean(continuing) && !json_is_string(continuing))
        return failure("continue_final_message must be true, false or the name of a message's member");
    request->field = json_is_true(continuing) ? "content" : json_string_value(continuing);
    if (request->field && json_is_true(prompt))
        return failure("continue_final_message and add_generation_prompt cannot both be set");
    return put(request->variables, "add_generation_prompt",
               json_boolean(!request->field && !json_is_false(prompt))) &&
           (!request->field || mark_continued(request));
}

bool chat_request_read(struct chat_request *request, const json_t *body, const json_t *tokens)
{
    *request = (struct chat_request){.variables = json_new_object()};
    json_t *variables = request->variables;
    if (!json_is_array(body) && !json_member(body, "messages"))
        return failure("a chat request must be an array of messages, or an object with 'messages'");
    json_t *own_tokens = json_deep_copy(tokens); /* other threads share the template's */
    bool ok = own_tokens && put_members(variables, own_tokens, false);
    json_decref(own_tokens);
    return ok && read_options(variables, body) &&
           read_messages(variables, json_is_array(body) ? body : json_member(body, "messages"),
                         json_is_true(json_member(body, CHAT_NULL_CONTENT))) &&
           read_objects(variables, body, "tools") && read_objects(variables, body, "documents") &&
           read_ending(request, body);
}

bool chat_request_finish(const struct chat_request *request, struct buffer *prompt)
{
    if (!request->continued)
        return true;
    const char *text = json_string_value(request->continued), *mark = NULL,
               *end = prompt->data + prompt->size;
    size_t size = json_string_length(request->continued), word = strlen(end_mark) - 1;
    jinja_strip(&text, &size, true);
    for (const char *at = prompt->data; (at = memmem(at, end - at, end_mark, word)); at++)
        mark = at;
    if (!mark || (size && !memmem(prompt->data, prompt->size, text, size)))
        return failure(
            "continue_final_message is set, but the template drops or changes the last message's %s",
            request->field);
    text = prompt->data;
    size = mark - text;
    if (mark[word] != ' ')
        jinja_strip(&text, &size, false);
    buffer_truncate(prompt, size);
    return true;
}

void chat_request_free(struct chat_request *request)
{
    json_decref(request->variables);
}
