/* Fits a conversation to what its template can render. Each message is treated by its neighbours alone, so
 * that a longer conversation's prompt starts as the shorter one's did. */
#include "base/json.h"
#include "base/memory.h"
#include "base/random.h"
#include "text/output_parser/messages.h"
#include "text/output_parser/tool_prompt.h"

#define ALPHANUMERIC "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789"

struct fitting {
    const struct markup *markup;
    unsigned skills;
    size_t calls; /* so far */
};

static bool has_role(const json_t *message, const char *role)
{
    return json_text_is(message, "role", role);
}

static struct span content_of(const json_t *message)
{
    return span_of_json(json_member(message, "content"));
}

static json_t *say(const char *role, json_t *content)
{
    return json_pack("{ss so}", "role", role, "content", content);
}

static struct buffer copy_content(const json_t *message)
{
    struct buffer text = {0};
    buffer_append(&text, content_of(message).data, content_of(message).size);
    return text;
}

/* Calls and their results */

static json_t *make_id(const struct fitting *fitting, const json_t *call, size_t index)
{
    const char *id = json_text(call, "id");
    if (fitting->markup->ids == IDS_NUMBERED) /* a template that writes its own counts within the message */
        return json_sprintf("functions.%s:%zu", json_text(json_member(call, "function"), "name"),
                            fitting->skills & SKILL_IDS ? fitting->calls : index);
    if (id && (fitting->markup->ids == IDS_ANY || (strlen(id) == 9 && strspn(id, ALPHANUMERIC) == 9)))
        return json_of_text(id);
    char letters[9];
    uint64_t bits = random_mix(fitting->calls + 1);
    for (size_t i = 0; i < sizeof letters; i++, bits /= strlen(ALPHANUMERIC))
        letters[i] = ALPHANUMERIC[bits % strlen(ALPHANUMERIC)];
    return json_of_bytes(letters, sizeof letters);
}

/* Gives each call its result, or NULL: the one with its id, or else the next that no call claims. Sets those
 * aside in `results`, where null takes their place. */
static bool claim_results(const json_t *calls, json_t *results)
{
    json_t *places = json_new_object();
    bool ok = true;
    for (size_t i = json_array_size(results); ok && i-- > 0;) {
        const char *id = json_text(json_array_get(results, i), "tool_call_id");
        ok = !id || message_put(places, id, json_integer((json_int_t)i));
    }
    for (size_t by_order = 0, next = 0; by_order < 2; by_order++) {
        for (size_t i = 0; ok && i < json_array_size(calls); i++) {
            json_t *call = json_array_get(calls, i), *place = json_member(places, json_text(call, "id"));
            while (by_order && json_is_null(json_array_get(results, next)))
                next++;
            size_t index = by_order ? next : place ? (size_t)json_integer_value(place) : SIZE_MAX;
            json_t *result = json_array_get(results, index);
            if (json_is_object(result) && !json_member(call, "result"))
                ok = message_put(call, "result", json_incref(result)) &&
                     json_array_set_new(results, index, json_null()) == 0;
        }
    }
    json_decref(places);
    return ok;
}

static bool fit_call(struct fitting *fitting, json_t *call, size_t index)
{
    json_t *function = json_member(call, "function"), *result = json_member(call, "result");
    struct buffer text = {0};
    if (fitting->skills & SKILL_STRING_ARGUMENTS)
        tool_prompt_write_json(&text, json_member(function, "arguments"));
    bool ok = (!(fitting->skills & SKILL_STRING_ARGUMENTS) ||
               message_put(function, "arguments", string_from(&text))) &&
              message_put(call, "id", make_id(fitting, call, index)) &&
              (!result || (message_put(result, "tool_call_id", json_incref(json_member(call, "id"))) &&
                           message_put(result, "name", json_incref(json_member(function, "name")))));
    fitting->calls++;
    return ok;
}

/* For a template that has one place for both. */
static bool move_text_to_reasoning(json_t *message)
{
    struct span reasoning = span_of_json(json_member(message, "reasoning_content"));
    if (!reasoning.size || !content_of(message).size)
        return true;
    struct buffer text = {0};
    buffer_append(&text, reasoning.data, reasoning.size);
    buffer_append_text(&text, newlines(2));
    buffer_append(&text, content_of(message).data, content_of(message).size);
    return message_put(message, "reasoning_content", string_from(&text)) &&
           message_put(message, "content", json_of_text(""));
}

/* Adds the message with its calls, then their results in the same order, or else each call with its result.
 */
static bool add_calls(struct fitting *fitting, json_t *fitted, json_t *message, json_t *calls)
{
    bool apart = content_of(message).size && !(fitting->skills & SKILL_TEXT_WITH_CALLS);
    bool ok = (apart || fitting->skills & SKILL_ALL_WITH_CALLS || move_text_to_reasoning(message)) &&
              messages_push(fitted, json_incref(message));
    for (size_t i = 0; ok && i < json_array_size(calls); i++) {
        json_t *call = json_array_get(calls, i), *result = json_member(call, "result");
        if (i == 0 ? apart : !(fitting->skills & SKILL_PARALLEL))
            ok = messages_push(fitted, message = say("assistant", json_of_text("")));
        if (fitting->skills & SKILL_NULL_CONTENT && !content_of(message).size)
            ok = ok && message_put(message, "content", json_null());
        ok = ok && fit_call(fitting, call, i) &&
             (json_member(message, "tool_calls") || message_put(message, "tool_calls", json_new_array())) &&
             messages_push(json_member(message, "tool_calls"), json_incref(call)) &&
             (!result || messages_push(fitted, json_incref(result)));
        json_object_del(call, "result");
    }
    return ok;
}

static bool add_written_calls(struct fitting *fitting, json_t *fitted, json_t *message, const json_t *calls,
                              struct buffer *results)
{
    struct buffer text = copy_content(message);
    tool_prompt_write_calls(&text, fitting->markup, calls);
    for (size_t i = 0; i < json_array_size(calls); i++) {
        const json_t *result = json_member(json_array_get(calls, i), "result");
        if (result)
            tool_prompt_write_result(results, content_of(result));
    }
    return message_put(message, "content", string_from(&text)) && messages_push(fitted, json_incref(message));
}

/* Adds a message, unless it is NULL, and the results that follow it. Those that answer none of its calls, or
 * that the template has no place for, become the user's. */
static bool add_exchange(struct fitting *fitting, json_t *fitted, json_t *message, json_t *results)
{
    json_t *calls = json_incref(json_member(message, "tool_calls"));
    struct buffer text = {0};
    json_object_del(message, "tool_calls");
    bool ok = !calls ? !message || messages_push(fitted, json_incref(message))
                     : claim_results(calls, results) &&
                           (fitting->skills & SKILL_CALLS
                                ? add_calls(fitting, fitted, message, calls)
                                : add_written_calls(fitting, fitted, message, calls, &text));
    for (size_t i = 0; i < json_array_size(results); i++)
        if (json_is_object(json_array_get(results, i)))
            tool_prompt_write_result(&text, content_of(json_array_get(results, i)));
    ok = ok && (!(text.size || text.failed) || messages_push(fitted, say("user", string_from(&text))));
    buffer_free(&text);
    json_decref(calls);
    return ok;
}

static bool fit_calls(struct fitting *fitting, json_t *fitted, const json_t *messages)
{
    json_t *results = json_new_array();
    bool ok = true;
    for (size_t i = 0; ok && i < json_array_size(messages); json_clear(results)) {
        json_t *message =
            has_role(json_array_get(messages, i), "tool") ? NULL : json_array_get(messages, i++);
        for (; ok && has_role(json_array_get(messages, i), "tool"); i++)
            ok = messages_push(results, json_incref(json_array_get(messages, i)));
        ok = ok && add_exchange(fitting, fitted, message, results);
    }
    json_decref(results);
    return ok;
}

static bool teach_tools(const struct fitting *fitting, json_t *messages, const json_t *tools)
{
    if (!has_role(json_array_get(messages, 0), "system") &&
        json_array_insert_new(messages, 0, say("system", json_of_text(""))) != 0)
        return failure("out of memory for the system message");
    struct buffer text = copy_content(json_array_get(messages, 0));
    buffer_append_text(&text, newlines(text.size ? 2 : 0));
    tool_prompt_write_tools(&text, fitting->markup, tools);
    return message_put(json_array_get(messages, 0), "content", string_from(&text));
}

/* The order of roles */

/* Whether it is a system message that has to be the user's. `leading` if only such come before it. */
static bool is_displaced(unsigned skills, const json_t *message, bool leading)
{
    return has_role(message, "system") && !(skills & (leading ? SKILL_SYSTEM : SKILL_MORE_SYSTEMS));
}

/* Whether `next` has to be merged into the message before it. */
static bool is_joined(unsigned skills, const json_t *message, const json_t *next, bool leading)
{
    bool displaced = is_displaced(skills, message, leading),
         next_displaced = is_displaced(skills, next, leading);
    if (displaced || next_displaced)
        return (displaced || has_role(message, "user")) && (next_displaced || has_role(next, "user"));
    return has_role(next, json_text(message, "role")) && !has_role(message, "tool") &&
           !json_member(message, "tool_calls") &&
           !(skills & (has_role(message, "system") ? SKILL_MORE_SYSTEMS : SKILL_REPEATS));
}

/* Gives the last of the messages from `first` to `last` the text that they all have under `key`. */
static bool join(const json_t *messages, size_t first, size_t last, const char *key)
{
    struct buffer text = {0};
    for (size_t i = first; first < last && i <= last; i++) {
        struct span part = span_of_json(json_member(json_array_get(messages, i), key));
        if (part.size && buffer_append_text(&text, newlines(text.size ? 2 : 0)))
            buffer_append(&text, part.data, part.size);
    }
    return !(text.size || text.failed) ||
           message_put(json_array_get(messages, last), key, string_from(&text));
}

/* Some templates refuse an empty turn, so one that is only there for the order has a space. */
static bool add_blank_turn(unsigned skills, json_t *fitted, const json_t *message, bool leading)
{
    const json_t *before = json_array_get(fitted, json_array_size(fitted) - 1);
    if (has_role(message, "assistant") && leading && !has_role(before, "user") &&
        !(skills & SKILL_ASSISTANT_FIRST))
        return messages_push(fitted, say("user", json_of_text(" ")));
    if (has_role(message, "user") && (has_role(before, "tool") || json_member(before, "tool_calls")) &&
        !(skills & SKILL_USER_AFTER_RESULT))
        return messages_push(fitted, say("assistant", json_of_text(" ")));
    return true;
}

static bool fit_assistant(unsigned skills, json_t *message, bool last)
{
    json_t *reasoning = json_member(message, "reasoning_content");
    if (json_string_length(reasoning) && skills & SKILL_THINKING_PARTS)
        return message_put(message, "content",
                           json_pack("[{ss sO} {ss sO}]", "type", "thinking", "thinking", reasoning, "type",
                                     "text", "text", json_member(message, "content")));
    bool empty = !content_of(message).size && !json_member(message, "tool_calls") && !last;
    return !empty || skills & SKILL_EMPTY || message_put(message, "content", json_of_text(" "));
}

static bool fit_roles(unsigned skills, json_t *fitted, const json_t *messages)
{
    bool ok = true, leading = true;
    for (size_t first = 0, last = 0; ok && first < json_array_size(messages); first = ++last) {
        json_t *message = json_array_get(messages, first), *next;
        bool was_leading = leading;
        for (;; message = next, last++) {
            leading &= has_role(message, "system");
            if (!(next = json_array_get(messages, last + 1)) || !is_joined(skills, message, next, leading))
                break;
        }
        ok =
            join(messages, first, last, "content") && join(messages, first, last, "reasoning_content") &&
            (!is_displaced(skills, message, leading) || message_put(message, "role", json_of_text("user"))) &&
            (!has_role(message, "assistant") || fit_assistant(skills, message, !next)) &&
            add_blank_turn(skills, fitted, message, was_leading) &&
            messages_push(fitted, json_incref(message));
    }
    return ok;
}

/* A copy with its messages in one form. It is escaped only then, since parts are joined and arguments parsed.
 */
static json_t *tidy_request(const struct chat_template *chat, const json_t *request, const json_t *messages)
{
    json_t *tidied = json_is_array(request) ? json_new_object() : json_copy(request);
    bool ok = message_put(tidied, "messages", json_new_array()) &&
              messages_tidy(json_member(tidied, "messages"), messages);
    json_t *escaped = ok ? chat_template_escape(chat, tidied) : NULL;
    json_decref(tidied);
    return escaped;
}

/* Puts a blank user's turn after the system messages at the start. */
static bool add_query(json_t *messages)
{
    size_t place = 0;
    while (has_role(json_array_get(messages, place), "system"))
        place++;
    return json_array_insert_new(messages, place, say("user", json_of_text(" "))) == 0 ||
           failure("out of memory for the messages");
}

static bool fit_and_render(const struct chat_template *chat, const json_t *request, bool adds_query,
                           struct chat_images *images, struct buffer *prompt)
{
    const json_t *messages = json_is_array(request) ? request : json_member(request, "messages"),
                 *given_tools = json_member(request, "tools");
    if (!messages || (given_tools && !json_is_array(given_tools)) || !chat_template_present(chat))
        return chat_template_render(chat, request, prompt); /* which says what is wrong */
    const struct tool_format *tool_format = tool_format_of(chat);
    bool offered = json_array_size(given_tools) && tool_format->skills[1] & SKILL_CALLS;
    struct fitting fitting = {tool_format->markup, tool_format->skills[offered], 0};
    json_t *paired = json_new_array(), *fitted = tidy_request(chat, request, messages);
    json_t *tidied = json_member(fitted, "messages"), *tools = json_incref(json_member(fitted, "tools"));
    json_object_set_new(fitted, CHAT_NULL_CONTENT, json_boolean(fitting.skills & SKILL_NULL_CONTENT));
    if (!offered)
        json_object_del(fitted, "tools");
    if (json_text_is(fitted, "continue_final_message", "thinking") ||
        json_text_is(fitted, "continue_final_message", "reasoning"))
        message_put(fitted, "continue_final_message", json_of_text("reasoning_content"));
    bool ok =
        fitted && fit_calls(&fitting, paired, tidied) && (!adds_query || add_query(paired)) &&
        (!json_array_size(tools) || fitting.skills & SKILL_TOOLS || teach_tools(&fitting, paired, tools)) &&
        message_put(fitted, "messages", json_new_array()) &&
        fit_roles(fitting.skills, json_member(fitted, "messages"), paired) &&
        chat_template_render_escaped(chat, fitted, images, prompt);
    json_decref(tools);
    json_decref(paired);
    json_decref(fitted);
    return ok;
}

/* Some templates insist on a question from the user, which an agent's history may have lost. */
bool conversation_render(const struct chat_template *chat, const json_t *request, struct chat_images *images,
                         struct buffer *prompt)
{
    if (fit_and_render(chat, request, false, images, prompt))
        return true;
    char refusal[ERROR_CAPACITY];
    error_copy(refusal);
    return fit_and_render(chat, request, true, images, prompt) || failure("%s", refusal);
}
