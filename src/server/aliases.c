/* The names that other servers have for our fields. Ours win where a request has both. */
#include "base/json_fields.h"
#include "base/memory.h"
#include "server/chat_body.h"

/* Takes `value`, which may be NULL. */
static void set_default(json_t *object, const char *key, json_t *value)
{
    if (value && !json_member(object, key))
        field_set(object, key, json_incref(value));
    json_decref(value);
}

/* llama.cpp has pairs, in which false bans a token. */
static void rename_biases(json_t *body)
{
    const json_t *pairs = json_member(body, "logit_bias");
    json_t *biases = json_is_array(pairs) ? json_new_object() : NULL;
    for (size_t i = 0; i < json_array_size(pairs); i++) {
        json_t *pair = json_array_get(pairs, i), *bias = json_array_get(pair, 1);
        char *key = json_dumps(json_array_get(pair, 0), JSON_COMPACT);
        field_set(biases, key ? key : "",
                  json_is_false(bias) ? json_integer(-100)
                  : bias              ? json_incref(bias)
                                      : json_null());
        deallocate(key);
    }
    if (biases)
        field_set(body, "logit_bias", biases);
}

/* A choice or a pattern gives text without quotes. */
static bool rename_format(json_t *body)
{
    static const char *const unsupported[] = {"grammar", "structural_tag", NULL};
    json_t *outputs = json_member(body, "structured_outputs");
    set_default(body, "guided_json", json_incref(json_member(body, "json_schema")));
    set_default(body, "guided_json", json_incref(json_member(outputs, "json")));
    set_default(body, "guided_json",
                json_is_true(json_member(outputs, "json_object")) ? json_pack("{s:s}", "type", "object")
                                                                  : NULL);
    set_default(body, "guided_choice", json_incref(json_member(outputs, "choice")));
    set_default(body, "guided_regex", json_incref(json_member(outputs, "regex")));
    json_t *given = json_member(body, "guided_json"), *choices = json_member(body, "guided_choice");
    const char *pattern = json_text(body, "guided_regex");
    json_t *schema = json_is_string(given)
                         ? json_parse("the schema", json_string_value(given), json_string_length(given))
                     : given   ? json_incref(given)
                     : choices ? json_pack("{s:s, s:O}", "type", "string", "enum", choices)
                     : pattern ? json_pack("{s:s, s:s++}", "type", "string", "pattern", "^(?:", pattern, ")$")
                               : NULL;
    if (given && !schema)
        return false;
    if (schema)
        set_default(
            body, "response_format",
            json_pack("{s:s, s:o, s:b}", "type", "json_schema", "schema", schema, "unquoted", !given));
    return field_is(body, "guided_regex", JSON_STRING) &&
           (fields_unsupported(outputs, unsupported) || failure_within("structured_outputs"));
}

/* Any of these says whether to reason, as a boolean or as an object's member. */
static json_t *find_thinking_switch(const json_t *body)
{
    const json_t *thinking = json_member(body, "thinking");
    json_t *switches[] = {json_member(json_member(body, "chat_template_kwargs"), "thinking"),
                          json_member(body, "enable_thinking"),
                          json_text(thinking, "type")
                              ? json_boolean(!json_text_is(thinking, "type", "disabled"))
                              : json_member(body, "thinking"),
                          json_member(json_member(body, "reasoning"), "enabled"),
                          json_member(body, "think"),
                          json_text_is(body, "reasoning_effort", "none") ? json_false() : NULL};
    for (size_t i = 0; i < COUNT_OF(switches); i++)
        if (json_is_boolean(switches[i]))
            return switches[i];
    return NULL;
}

static void rename_thinking(json_t *body)
{
    const json_t *reasoning = json_member(body, "reasoning");
    set_default(body, "reasoning_effort", json_incref(json_member(reasoning, "effort")));
    set_default(body, "reasoning_effort", json_of_text(json_text(body, "think")));
    set_default(body, "thinking_token_budget",
                json_incref(json_member(json_member(body, "thinking"), "budget_tokens")));
    set_default(body, "thinking_token_budget", json_incref(json_member(reasoning, "max_tokens")));
    json_t *thinks = find_thinking_switch(body);
    set_default(body, "chat_template_kwargs", json_new_object());
    set_default(json_member(body, "chat_template_kwargs"), "enable_thinking", thinks);
}

bool aliases_rename(json_t *body)
{
    static const char *const names[][2] = {{"repeat_penalty", "repetition_penalty"},
                                           {"repeat_last_n", "repetition_context_size"},
                                           {"repeat_last_n", "presence_context_size"},
                                           {"repeat_last_n", "frequency_context_size"},
                                           {"n_predict", "max_tokens"},
                                           {"n_probs", "top_logprobs"},
                                           {"thinking_budget", "thinking_token_budget"},
                                           {"thinking_budget_tokens", "thinking_token_budget"}};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        set_default(body, names[i][1], json_incref(json_member(body, names[i][0])));
    rename_biases(body);
    rename_thinking(body);
    return rename_format(body);
}
