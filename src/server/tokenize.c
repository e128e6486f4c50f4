#include "server/tokenize.h"

#include "base/json_fields.h"
#include "server/status.h"

/* llama.cpp has `content`, and adds BOS only if asked. vLLM has `prompt` or `messages`, and adds it. */
static bool rewrite(struct response *response, json_t *body)
{
    static const char *const unsupported[] = {"with_pieces", NULL};
    bool is_llama_cpps = json_member(body, "content"), adds_special = false, parses_special = true;
    if (!fields_unsupported(body, unsupported) || !field_truth(body, "add_special", &adds_special) ||
        !field_truth(body, "parse_special", &parses_special))
        return false;
    if (!parses_special)
        return failure("parse_special cannot be false");
    if (json_member(body, "messages"))
        return true;
    response->adapter = &COMPLETION_ADAPTER;
    if (!field_needed(body, is_llama_cpps ? "content" : "prompt", JSON_STRING))
        return false;
    if (is_llama_cpps) {
        field_set(body, "prompt", json_incref(json_member(body, "content")));
        field_set(body, "add_special_tokens", json_boolean(adds_special));
    }
    return true;
}

/* The ids are printed directly, since as JSON values they would take twenty times the memory. */
bool tokenize_answer(struct response *response, json_t *body)
{
    if (!rewrite(response, body)) {
        json_decref(body);
        return false;
    }
    size_t count = 0;
    int32_t *ids = response_tokenize(response, body, &count);
    if (!ids)
        return false;
    struct buffer *text = &response->output.text;
    buffer_print(text, "{\"count\":%zu,\"max_model_len\":%lld,\"tokens\":[", count,
                 status_context(response->server, 0));
    for (size_t i = 0; i < count; i++)
        buffer_print(text, i ? ",%d" : "%d", ids[i]);
    yoke_free(ids);
    return buffer_append_text(text, "]}") && !text->failed;
}

static int32_t *read_ids(const json_t *list)
{
    int32_t *ids = allocate(json_array_size(list) + 1, sizeof *ids);
    for (size_t i = 0; ids && i < json_array_size(list); i++) {
        const json_t *item = json_array_get(list, i);
        ids[i] = (int32_t)json_integer_value(item);
        if (!json_is_integer(item) || ids[i] != json_integer_value(item)) {
            deallocate(ids);
            error_set("tokens: item %zu is not a token id", i);
            return NULL;
        }
    }
    return ids;
}

bool detokenize_answer(struct response *response, json_t *body)
{
    const json_t *list = json_member(body, "tokens");
    size_t size = 0;
    int32_t *ids = field_needed(body, "tokens", JSON_ARRAY) ? read_ids(list) : NULL;
    char *bytes =
        ids ? yoke_engine_detokenize(response->server->engine, ids, json_array_size(list), &size) : NULL;
    /* The text is copied into a value, and written twice, before the output counts it. */
    bool ok = bytes && memory_tracker_reserve(&response->memory, 3 * size);
    json_t *text = ok ? json_of_bytes(bytes, size) : NULL,
           *answer = text ? json_pack("{s:O, s:O}", "content", text, "prompt", text) : NULL;
    ok = answer && json_append(&response->output.text, answer);
    if (ok)
        response->status = 200;
    json_decref(answer);
    json_decref(text);
    yoke_free(bytes);
    deallocate(ids);
    json_decref(body);
    return ok;
}
