/* Embeddings in OpenAI's and Ollama's forms, and reranking in Cohere's and Jina's. */
#include <sodium.h>
#include <stdlib.h>

#include "base/json_fields.h"
#include "base/system.h"
#include "server/response.h"
#include "server/status.h"

static bool rewrite_openai(struct response *response, json_t *body)
{
    bool base64 = json_text_is(body, "encoding_format", "base64");
    response->settings = json_pack("{s:b}", "base64", base64);
    return base64 || !json_member(body, "encoding_format") ||
           json_text_is(body, "encoding_format", "float") ||
           failure("encoding_format must be float or base64");
}

/* The numbers are printed directly, since as JSON values they would take twenty times the memory. */
static void write_numbers(struct buffer *text, const struct buffer *values)
{
    const float *numbers = (const float *)values->data;
    for (size_t i = 0; i < values->size / sizeof *numbers; i++)
        buffer_print(text, i ? ",%.9g" : "[%.9g", numbers[i]);
    buffer_append_text(text, "]");
}

static void write_base64(struct buffer *text, const struct buffer *values)
{
    size_t size = sodium_base64_ENCODED_LEN(values->size, sodium_base64_VARIANT_ORIGINAL);
    buffer_append_text(text, "\"");
    char *encoded = buffer_extend(text, size);
    if (!encoded)
        return;
    sodium_bin2base64(encoded, size, (const unsigned char *)values->data, values->size,
                      sodium_base64_VARIANT_ORIGINAL);
    encoded[size - 1] = '"';
}

/* Writes an object, which it takes, without its closing brace. */
static bool open_object(struct buffer *text, json_t *members)
{
    bool ok = json_append(text, members);
    json_decref(members);
    if (ok)
        buffer_truncate(text, text->size - 1);
    return ok;
}

static json_t *json_of_usage(const struct response *response)
{
    json_int_t tokens = response_usage(response).prompt;
    return json_pack("{s:I, s:I}", "prompt_tokens", tokens, "total_tokens", tokens);
}

static bool write_openai(struct response *response)
{
    struct buffer *text = &response->output.text;
    bool base64 = json_is_true(json_member(response->settings, "base64"));
    if (!open_object(text, json_pack("{s:s, s:o, s:o}", "object", "list", "model",
                                     json_of_text(response->model), "usage", json_of_usage(response))))
        return false;
    for (size_t i = 0; i < response->choice_count; i++) {
        buffer_print(text, ",%s{\"object\":\"embedding\",\"index\":%zu,\"embedding\":", i ? "" : "\"data\":[",
                     i);
        (base64 ? write_base64 : write_numbers)(text, &response->choices[i].values);
        buffer_append_text(text, "}");
    }
    return buffer_append_text(text, "]}");
}

/* This route's embeddings have unit length, whatever the model. */
static bool rewrite_ollama(struct response *response, json_t *body)
{
    (void)response;
    field_set(body, "normalize", json_true());
    return true;
}

/* Apps send a request without input to have the model loaded. */
static json_t *answer_ollama_without_model(const struct response *response, const json_t *body)
{
    const json_t *input = json_member(body, "input");
    if (json_is_array(input) ? json_array_size(input) : input && !json_text_is(body, "input", ""))
        return NULL;
    return json_pack("{s:o, s:[]}", "model", status_ollama_name(response->model), "embeddings");
}

static bool write_ollama(struct response *response)
{
    struct buffer *text = &response->output.text;
    if (!open_object(text,
                     json_pack("{s:o, s:I, s:i, s:I}", "model", status_ollama_name(response->model),
                               "total_duration", (json_int_t)((clock_now() - response->submitted_at) * 1e9),
                               "load_duration", 0, "prompt_eval_count", response_usage(response).prompt)))
        return false;
    for (size_t i = 0; i < response->choice_count; i++) {
        buffer_append_text(text, i ? "," : ",\"embeddings\":[");
        write_numbers(text, &response->choices[i].values);
    }
    return buffer_append_text(text, "]}");
}

static bool rewrite_ollama_single(struct response *response, json_t *body)
{
    (void)response;
    field_set(body, "input", json_incref(json_member(body, "prompt")));
    return field_needed(body, "prompt", JSON_STRING);
}

static bool write_ollama_single(struct response *response)
{
    struct buffer *text = &response->output.text;
    buffer_append_text(text, "{\"embedding\":");
    write_numbers(text, &response->choices->values);
    return buffer_append_text(text, "}");
}

static bool rewrite_rerank(struct response *response, json_t *body)
{
    json_t *documents = json_member(body, "documents");
    size_t top_n = 0;
    bool returns_documents = false;
    if (!field_count(body, "top_n", -1, INT32_MAX, &top_n) ||
        !field_truth(body, "return_documents", &returns_documents))
        return false;
    size_t count = json_array_size(documents);
    response->settings = json_pack("{s:I, s:I, s:O*}", "count", (json_int_t)count, "top_n",
                                   (json_int_t)(top_n ? smaller(top_n, count) : count), "documents",
                                   returns_documents ? documents : NULL);
    return true;
}

struct ranked_document {
    size_t index;
    double score;
};

static int compare_ranked(const void *first, const void *second)
{
    const struct ranked_document *a = first, *b = second;
    return a->score != b->score ? (a->score < b->score ? 1 : -1) : (a->index > b->index ? 1 : -1);
}

/* With an embedding model the first choice is the query, and the score is the cosine similarity. */
static double score_of(const struct response *response, size_t index, size_t count)
{
    if (response->choice_count == count)
        return *(const float *)response->choices[index].values.data;
    const struct buffer *query = &response->choices[0].values,
                        *document = &response->choices[1 + index].values;
    double sum = 0;
    for (size_t i = 0; i < query->size / sizeof(float); i++)
        sum += (double)((const float *)query->data)[i] * ((const float *)document->data)[i];
    return sum;
}

static json_t *json_of_ranked(const struct response *response, struct ranked_document ranked)
{
    json_t *document = json_array_get(json_member(response->settings, "documents"), ranked.index);
    return json_pack("{s:I, s:f, s:o*}", "index", (json_int_t)ranked.index, "relevance_score", ranked.score,
                     "document",
                     json_is_string(document) ? json_pack("{s:O}", "text", document) : json_incref(document));
}

static json_t *whole_rerank(struct response *response)
{
    size_t count = json_integer_value(json_member(response->settings, "count")),
           top_n = json_integer_value(json_member(response->settings, "top_n"));
    struct ranked_document *ranking = allocate(count, sizeof *ranking);
    if (!ranking)
        return NULL;
    for (size_t i = 0; i < count; i++)
        ranking[i] = (struct ranked_document){i, score_of(response, i, count)};
    qsort(ranking, count, sizeof *ranking, compare_ranked);
    json_t *results = json_new_array();
    for (size_t i = 0; i < top_n; i++)
        list_add(results, json_of_ranked(response, ranking[i]));
    deallocate(ranking);
    return json_pack("{s:s+, s:s, s:o, s:o, s:o}", "id", "rerank-", response->key, "object", "list", "model",
                     json_of_text(response->model), "usage", json_of_usage(response), "results", results);
}

const struct api_adapter EMBEDDINGS_ADAPTER = {
    .kind = YOKE_EMBEDDING, .rewrite = rewrite_openai, .write_whole = write_openai, .error = openai_error};
const struct api_adapter RERANK_ADAPTER = {
    .kind = YOKE_RERANK, .rewrite = rewrite_rerank, .whole = whole_rerank, .error = openai_error};
const struct api_adapter OLLAMA_EMBED_ADAPTER = {.kind = YOKE_EMBEDDING,
                                                 .rewrite = rewrite_ollama,
                                                 .write_whole = write_ollama,
                                                 .error = ollama_error,
                                                 .answer_without_model = answer_ollama_without_model};
const struct api_adapter OLLAMA_EMBEDDINGS_ADAPTER = {.kind = YOKE_EMBEDDING,
                                                      .rewrite = rewrite_ollama_single,
                                                      .write_whole = write_ollama_single,
                                                      .error = ollama_error};
