#include "server/status.h"

#include <sodium.h>
#include <string.h>
#include <time.h>

#include "base/json_fields.h"
#include "base/text.h"

static json_t *status_of_engine(const struct server *server)
{
    char *text = yoke_engine_status(server->engine);
    json_t *status = text ? json_parse("the engine's status", text, strlen(text)) : NULL;
    yoke_free(text);
    return status;
}

json_t *status_health(const struct server *server)
{
    json_t *status = status_of_engine(server), *missing = json_member(status, "missing");
    json_t *health =
        json_pack("{s:O, s:O*, s:O*}", "status", json_member(status, "status"), "reason",
                  json_member(status, "reason"), "missing", json_array_size(missing) ? missing : NULL);
    json_decref(status);
    return health;
}

json_int_t status_context(const struct server *server)
{
    json_t *status = status_of_engine(server);
    json_int_t context = json_integer_value(json_member(status, "context"));
    json_decref(status);
    return context;
}

json_t *status_date(int64_t seconds)
{
    char date[32];
    strftime(date, sizeof date, "%Y-%m-%dT%H:%M:%SZ", gmtime_r(&(time_t){seconds}, &(struct tm){0}));
    return json_of_text(date);
}

/* With the members of OpenAI and Anthropic, and vLLM's for the context. */
json_t *status_model(const struct server *server)
{
    json_int_t context = status_context(server);
    return json_pack("{s:o, s:s, s:I, s:s, s:s, s:o, s:o, s:s, s:I, s:I}", "id",
                     json_of_text(server->settings->name), "object", "model", "created",
                     (json_int_t)server->created, "owned_by", "yoke", "type", "model", "display_name",
                     json_of_text(server->settings->name), "created_at", status_date(server->created),
                     "lifecycle", "active", "max_input_tokens", context - 1, "max_model_len", context);
}

json_t *status_ollama_name(const char *name)
{
    return json_pack("s+", name, strchr(name, ':') ? "" : ":latest");
}

/* Apps show the start of a digest, and tell models apart by it. It is the name's, since hashing weights takes
 * minutes. */
static json_t *digest_of(const char *name)
{
    unsigned char hash[crypto_hash_sha256_BYTES];
    char text[2 * sizeof hash + 1];
    crypto_hash_sha256(hash, (const unsigned char *)name, strlen(name));
    return json_of_text(sodium_bin2hex(text, sizeof text, hash, sizeof hash));
}

static json_int_t weight_bytes(const json_t *ranks, bool only_on_gpus)
{
    json_int_t bytes = 0;
    for (size_t i = 0; i < json_array_size(ranks); i++) {
        const json_t *rank = json_array_get(ranks, i);
        if (!only_on_gpus || !text_starts_with(json_text(rank, "device"), "cpu"))
            bytes += json_integer_value(json_member(rank, "weights_bytes"));
    }
    return bytes;
}

static json_t *json_of_model_info(const char *name, const json_t *status)
{
    char context_key[128], width_key[128];
    const char *family = json_text(status, "model_type");
    const char *slash = strrchr(name, '/');
    snprintf(context_key, sizeof context_key, "%s.context_length", family);
    snprintf(width_key, sizeof width_key, "%s.embedding_length", family);
    return json_pack("{s:s, s:o, s:O, s:O*}", "general.architecture", family, "general.basename",
                     json_of_text(slash && slash[1] ? slash + 1 : name), context_key,
                     json_member(status, "context"), width_key, json_member(status, "dimensions"));
}

/* Every model that generates can call tools, since a template without them is taught a format. */
static json_t *json_of_capabilities(const json_t *status)
{
    if (!json_text_is(status, "task", "generate"))
        return json_pack("[s]", json_text_is(status, "task", "embed") ? "embedding" : "rerank");
    return json_pack("[s, s, s*, s*]", "completion", "tools",
                     json_integer_value(json_member(status, "max_image_tokens")) ? "vision" : NULL,
                     json_is_true(json_member(status, "reasoning")) ? "thinking" : NULL);
}

json_t *status_ollama_model(const struct server *server)
{
    json_t *status = status_of_engine(server), *context = json_member(status, "context");
    if (!status)
        return NULL;
    const json_t *ranks = json_member(status, "ranks");
    const char *name = server->settings->name, *family = json_text(status, "model_type");
    json_t *model =
        json_pack("{s:o, s:o, s:o, s:o, s:o, s:I, s:I, s:O, s:{s:s, s:[s]}, s:o, s:o}", "name",
                  status_ollama_name(name), "model", status_ollama_name(name), "modified_at",
                  status_date(server->created), "expires_at", status_date(UINT32_MAX), "digest",
                  digest_of(name), "size", weight_bytes(ranks, false), "size_vram", weight_bytes(ranks, true),
                  "context_length", context, "details", "family", family, "families", family, "model_info",
                  json_of_model_info(name, status), "capabilities", json_of_capabilities(status));
    json_decref(status);
    return model;
}

json_t *status_whole(const struct server *server)
{
    json_t *status = status_of_engine(server);
    json_t *whole = status ? json_pack("{s:s, s:o}", "version", yoke_version(), "model",
                                       json_of_text(server->settings->name))
                           : NULL;
    json_object_del(status, "reason");
    json_object_del(status, "counters");
    json_object_update_new(whole, status);
    return whole;
}

static void describe(struct buffer *text, const char *name, const char *type, const char *help)
{
    buffer_print(text, "# HELP yoke_%s %s\n# TYPE yoke_%s %s\n", name, help, name, type);
}

static void add_engine_metrics(struct buffer *text, const json_t *status)
{
    static const struct {
        const char *name, *member;
        bool is_counter; /* the member is among the `counters` */
        const char *help;
    } metrics[] = {
        {"requests_running", "running", false, "Sequences that are being computed."},
        {"requests_waiting", "waiting", false, "Requests in the queue."},
        {"prompt_tokens_total", "prompt_tokens", true, "Prompt tokens that were prefilled."},
        {"cached_tokens_total", "cached_tokens", true, "Prompt tokens that came from the prefix cache."},
        {"generated_tokens_total", "generated_tokens", true, "Completion tokens."},
        {"guessed_tokens_total", "draft_tokens", true, "Draft tokens that were verified."},
        {"accepted_tokens_total", "accepted_tokens", true, "Draft tokens that were accepted."},
        {"disk_cached_tokens_total", "disk_cached_tokens", true,
         "Cached tokens that were read from the disk."},
        {"encoded_images_total", "encoded_images", true, "Images that the vision tower has encoded."},
        {"preemptions_total", "preemptions", true, "Times that a sequence was preempted."},
        {"request_memory_bytes", "request_memory_bytes", true,
         "Memory that requests hold beside the KV cache."},
        {"request_memory_limit_bytes", "request_memory_limit_bytes", true, "The most that they may hold."},
        {"restarts_total", "restarts", true, "Times that the ranks were started again."},
        {"cache_tokens", "cached_tokens", false, "Tokens in the prefix cache."},
    };
    const json_t *counters = json_member(status, "counters");
    for (size_t i = 0; i < COUNT_OF(metrics); i++) {
        const json_t *value = json_member(metrics[i].is_counter ? counters : status, metrics[i].member);
        describe(text, metrics[i].name, strstr(metrics[i].name, "_total") ? "counter" : "gauge",
                 metrics[i].help);
        buffer_print(text, "yoke_%s %lld\n", metrics[i].name, json_integer_value(value));
    }
    describe(text, "time_to_first_token_seconds", "summary", "From joining the queue to the first token.");
    buffer_print(text,
                 "yoke_time_to_first_token_seconds_sum %.6f\nyoke_time_to_first_token_seconds_count %lld\n",
                 json_number_value(json_member(counters, "first_token_seconds")),
                 json_integer_value(json_member(counters, "first_tokens")));
}

static void add_rank_metrics(struct buffer *text, const json_t *ranks)
{
    static const char *const gauges[][3] = {
        {"rank_up", "state", "Whether the rank answers."},
        {"rank_weights_bytes", "weights_bytes", "The weights that the rank holds."},
        {"rank_cache_bytes", "cache_bytes", "The rank's KV cache that is in use."},
        {"rank_cache_limit_bytes", "cache_limit_bytes", "What the rank's KV cache can grow to."}};
    for (size_t i = 0; i < COUNT_OF(gauges); i++) {
        describe(text, gauges[i][0], "gauge", gauges[i][2]);
        for (size_t rank = 0; rank < json_array_size(ranks); rank++) {
            const json_t *figures = json_array_get(ranks, rank);
            buffer_print(text, "yoke_%s{rank=\"%zu\"} %lld\n", gauges[i][0], rank,
                         i ? (long long)json_integer_value(json_member(figures, gauges[i][1]))
                           : json_text_is(figures, "state", "ready"));
        }
    }
}

bool status_metrics(const struct server *server, struct buffer *text)
{
    describe(text, "requests_total", "counter", "Requests to the model that have ended, by their status.");
    for (size_t status = 0; status < COUNT_OF(server->answered); status++)
        if (server->answered[status] || status == 200)
            buffer_print(text, "yoke_requests_total{status=\"%zu\"} %zu\n", status,
                         (size_t)server->answered[status]);
    json_t *status = status_of_engine(server);
    add_engine_metrics(text, status);
    add_rank_metrics(text, json_member(status, "ranks"));
    bool ok = status && !text->failed;
    json_decref(status);
    return ok;
}
