#include "text/control_tokens.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "base/json.h"
#include "text/tokenizer/pipeline.h"

enum token_kind { TOKEN_TEXT, TOKEN_CONTROL, TOKEN_STOP };

struct control_tokens {
    const struct added_set *added;
    uint8_t *kinds;   /* by the place in that set */
    bool starts[256]; /* whether a control token starts with this sign */
};

/* Many tokenizers do not call their tags for roles, reasoning and tools special. Others add plain words, runs
 * of spaces or HTML's tags. */
static bool is_control(const struct added_token *token, const struct chat_template *chat)
{
    static const char *const patterns[] = {"<|*|>", "<｜*｜>", "<*think>", "<*tool_call>",
                                           "<*tool_response>"};
    const char *text = token->text.data;
    bool is = token->special || (strchr("<[", *text) && chat_template_mentions(chat, text));
    for (size_t i = 0; i < COUNT_OF(patterns); i++)
        is |= fnmatch(patterns[i], text, 0) == 0;
    return is;
}

struct control_tokens *control_tokens_find(const struct tokenizer *tokenizer,
                                           const struct chat_template *chat, const struct tokens *stops)
{
    const struct added_set *added = &tokenizer->added_spellings;
    struct control_tokens *control = allocate(1, sizeof *control);
    if (!control || !(control->kinds = allocate(added->count, 1))) {
        deallocate(control);
        return NULL;
    }
    control->added = added;
    for (size_t i = 0; i < added->count; i++) {
        const struct added_token *token = &added->tokens[i];
        control->kinds[i] = is_control(token, chat) ? TOKEN_CONTROL : TOKEN_TEXT;
        for (size_t k = 0; k < stops->count; k++)
            control->kinds[i] = stops->ids[k] == token->id ? TOKEN_STOP : control->kinds[i];
        if (control->kinds[i] != TOKEN_TEXT && strchr("<[", *token->text.data))
            control->starts[(uint8_t)*token->text.data] = true;
    }
    return control;
}

void control_tokens_free(struct control_tokens *control)
{
    if (control)
        deallocate(control->kinds);
    deallocate(control);
}

/* Whether the character from `at` to `next` must be followed by a break. `least` is the first kind that the
 * text may not hold. A bracket with a combining mark starts no token, and may have to be normalised as one
 * character. */
static bool needs_break(const struct control_tokens *control, struct span text, size_t at, size_t next,
                        enum token_kind least)
{
    const struct added_token *token = added_longest_at(control->added, text, at);
    if (token)
        return control->kinds[token - control->added->tokens] >= least;
    return least == TOKEN_CONTROL && control->starts[(uint8_t)text.data[at]] &&
           (next == text.size || utf8proc_get_property(character_next(text, &next))->combining_class == 0);
}

/* Leaves the buffer empty if nothing changes. */
static bool escape_text(const struct control_tokens *control, struct span text, enum token_kind least,
                        struct buffer *escaped)
{
    size_t copied = 0;
    for (size_t at = 0, next = 0; at < text.size; at = next)
        if (character_next(text, &next) == TOKEN_BREAK_CODE || needs_break(control, text, at, next, least)) {
            buffer_append(escaped, text.data + copied, next - copied);
            buffer_append_text(escaped, TOKEN_BREAK);
            copied = next;
        }
    return copied == 0 || buffer_append(escaped, text.data + copied, text.size - copied);
}

/* What the members of an object are to the request. */
enum request_level { LEVEL_REQUEST, LEVEL_VARIABLES, LEVEL_MESSAGE, LEVEL_DATA };

static json_t *escape(const struct control_tokens *control, json_t *value, enum request_level level,
                      enum token_kind least);

/* The assistant's reasoning and calls hold the tokens that it generated, but a stop token is never among
 * those. An id must stay equal to that of its result. Some variables are meant to be tokens. */
static json_t *escape_member(const struct control_tokens *control, const json_t *object, const char *key,
                             json_t *value, enum request_level level, enum token_kind least)
{
    if (level == LEVEL_REQUEST && strcmp(key, "messages") == 0)
        return escape(control, value, LEVEL_MESSAGE, least);
    if (level == LEVEL_REQUEST && strcmp(key, "chat_template_kwargs") == 0)
        return escape(control, value, LEVEL_VARIABLES, least);
    if (level == LEVEL_REQUEST && strcmp(key, "tools") != 0 && strcmp(key, "documents") != 0 &&
        strcmp(key, "reasoning_effort") != 0)
        return json_incref(value);
    if (level == LEVEL_VARIABLES && (fnmatch("*_token", key, 0) == 0 || strcmp(key, "role_mapping") == 0))
        return json_incref(value);
    if (level == LEVEL_MESSAGE && json_text_is(object, "role", "assistant"))
        least = TOKEN_STOP;
    bool is_call_id = strcmp(key, "id") == 0 && json_member(object, "function");
    return escape(control, value, LEVEL_DATA, is_call_id ? TOKEN_CONTROL : least);
}

static json_t *escape(const struct control_tokens *control, json_t *value, enum request_level level,
                      enum token_kind least)
{
    struct buffer text = {0};
    if (json_is_string(value)) {
        bool ok = escape_text(control, (struct span){json_string_value(value), json_string_length(value)},
                              least, &text);
        json_t *string = !ok ? NULL : text.size ? json_of_bytes(text.data, text.size) : json_incref(value);
        buffer_free(&text);
        return string;
    }
    if (!json_is_array(value) && !json_is_object(value))
        return json_incref(value);
    json_t *copy = json_is_array(value) ? json_new_array() : json_new_object();
    bool ok = copy;
    for (size_t i = 0; ok && i < json_array_size(value); i++)
        ok = json_array_append_new(copy, escape(control, json_array_get(value, i),
                                                level == LEVEL_MESSAGE ? level : LEVEL_DATA, least)) == 0;
    for (json_entry *entry = json_first(value); ok && entry; entry = json_next(entry)) {
        struct span key = {json_key(entry), strlen(json_key(entry))};
        buffer_truncate(&text, 0);
        ok = escape_text(control, key, least, &text) &&
             json_object_set_new(copy, text.size ? text.data : key.data,
                                 escape_member(control, value, key.data, json_value(entry), level, least)) ==
                 0;
    }
    buffer_free(&text);
    if (!ok)
        json_decref(copy);
    return ok ? copy : NULL;
}

json_t *control_tokens_escape(const struct control_tokens *control, const json_t *request)
{
    json_t *given = (json_t *)request;
    json_t *escaped =
        control ? escape(control, given, json_is_array(given) ? LEVEL_MESSAGE : LEVEL_REQUEST, TOKEN_CONTROL)
                : json_incref(given);
    if (!escaped)
        error_set("out of memory for the request");
    return escaped;
}
