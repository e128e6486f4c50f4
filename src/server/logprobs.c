#include "server/logprobs.h"

#include <math.h>
#include <string.h>

#include "base/json_fields.h"
#include "base/memory.h"

struct scored_token {
    uint32_t offset; /* in characters */
    uint32_t count;
    yoke_logprob scores[];
};

static size_t logprobs_token_size(size_t alternatives)
{
    return sizeof(struct scored_token) + (1 + alternatives) * sizeof(yoke_logprob);
}

static void append_bytes(const yoke_engine *engine, int32_t token, struct buffer *bytes)
{
    size_t size;
    char *text = yoke_token_bytes(engine, token, &size);
    if (text)
        buffer_append(bytes, text, size);
    yoke_free(text);
}

/* A character counts with the token that has its first byte. */
bool logprobs_add(struct logprobs *logprobs, const yoke_logprob *scores, size_t count)
{
    struct scored_token *token =
        buffer_extend(&logprobs->tokens, logprobs_token_size(logprobs->alternatives));
    if (!token)
        return false;
    *token = (struct scored_token){logprobs->characters, count};
    memcpy(token->scores, scores, count * sizeof *scores);
    logprobs->count++;
    struct buffer bytes = {0};
    append_bytes(logprobs->engine, scores->token, &bytes);
    for (size_t i = 0; i < bytes.size; i++)
        logprobs->characters += (bytes.data[i] & 0xc0) != 0x80;
    buffer_free(&bytes);
    return true;
}

/* JSON has no infinity, and OpenAI gives -9999 for what is all but impossible. */
static json_t *json_of_value(yoke_logprob score)
{
    return isnan(score.value) ? json_null() : json_real(fmax(score.value, -9999));
}

static json_t *json_of_token(const yoke_engine *engine, yoke_logprob score)
{
    struct buffer bytes = {0};
    append_bytes(engine, score.token, &bytes);
    json_t *text = json_of_bytes(bytes.data, bytes.size);
    buffer_free(&bytes);
    return text;
}

static json_t *json_of_score(const yoke_engine *engine, yoke_logprob score)
{
    struct buffer bytes = {0};
    json_t *numbers = json_new_array();
    append_bytes(engine, score.token, &bytes);
    for (size_t i = 0; i < bytes.size; i++)
        list_add(numbers, json_integer((uint8_t)bytes.data[i]));
    json_t *entry =
        json_pack("{s:i, s:o, s:o, s:o}", "id", score.token, "token", json_of_bytes(bytes.data, bytes.size),
                  "logprob", json_of_value(score), "bytes", numbers);
    buffer_free(&bytes);
    return entry;
}

static json_t *json_of_entry(const yoke_engine *engine, const struct scored_token *token)
{
    json_t *entry = json_of_score(engine, token->scores[0]), *alternatives = json_new_array();
    for (size_t i = 1; i < token->count; i++)
        list_add(alternatives, json_of_score(engine, token->scores[i]));
    field_set(entry, "top_logprobs", alternatives);
    return entry;
}

/* Of several tokens with one text, the likeliest stands for it. A key ends at a NUL. */
static json_t *json_of_alternatives(const yoke_engine *engine, const struct scored_token *token)
{
    json_t *alternatives = isnan(token->scores[0].value) ? json_null() : json_new_object();
    for (size_t i = 1; i < token->count; i++) {
        json_t *text = json_of_token(engine, token->scores[i]);
        const char *key = json_string_value(text);
        if (!json_get(alternatives, key))
            json_object_set_new(alternatives, key, json_of_value(token->scores[i]));
        json_decref(text);
    }
    return alternatives;
}

static json_t *json_of_item(const yoke_engine *engine, const struct scored_token *token,
                            enum logprobs_list list)
{
    switch (list) {
    case LOGPROBS_ENTRIES:
        return json_of_entry(engine, token);
    case LOGPROBS_TOKENS:
        return json_of_token(engine, token->scores[0]);
    case LOGPROBS_VALUES:
        return json_of_value(token->scores[0]);
    case LOGPROBS_ALTERNATIVES:
        return json_of_alternatives(engine, token);
    case LOGPROBS_OFFSETS:
        return json_integer(token->offset);
    }
    return NULL;
}

bool logprobs_write(const struct logprobs *logprobs, enum logprobs_list list, size_t index,
                    struct buffer *text)
{
    const void *token = logprobs->tokens.data + index * logprobs_token_size(logprobs->alternatives);
    json_t *item = json_of_item(logprobs->engine, token, list);
    bool ok = json_append(text, item);
    json_decref(item);
    return ok;
}

void logprobs_free(struct logprobs *logprobs)
{
    buffer_free(&logprobs->tokens);
}
