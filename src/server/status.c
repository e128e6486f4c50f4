#include "server/status.h"

#include <math.h>
#include <time.h>

#include "server/fields.h"
#include "worker/speculator.h"

static bool check_job(const struct server *server)
{
    json_t *status = recovery_status(server->recovery);
    bool ok = !json_text(status, "reason") || failure("%s", json_text(status, "reason"));
    json_decref(status);
    return ok;
}

static bool check_ranks(const struct server *server)
{
    json_t *reports = heartbeat_read(server->worker_settings->heartbeat);
    bool ok = true;
    for (size_t rank = 0; ok && rank < json_array_size(reports); rank++) {
        const json_t *report = json_array_get(reports, rank);
        ok = json_text_is(report, "state", "ready") ||
             failure("rank %zu on %s is %s", rank, json_text(report, "host"), json_text(report, "state"));
    }
    json_decref(reports);
    return ok;
}

const char *status_health(struct server *server)
{
    enum engine_state state = engine_figures(&server->engine).state;
    if (state == ENGINE_LOADING) {
        if (check_job(server))
            error_set("the model is still loading");
        return "loading";
    }
    if (!check_job(server) || (engine_await(&server->engine, 0) && !check_ranks(server)))
        return "unhealthy";
    if (state != ENGINE_READY)
        error_set("the server is shutting down");
    return state == ENGINE_READY ? "ok" : "draining";
}

json_t *status_missing(struct server *server)
{
    json_t *status = recovery_status(server->recovery),
           *missing = json_incref(json_member(status, "missing"));
    json_decref(status);
    return missing;
}

/* With the members of OpenAI and Anthropic, and vLLM's for the context. */
json_t *status_model(struct server *server)
{
    json_int_t context = (json_int_t)engine_figures(&server->engine).context;
    char date[32];
    strftime(date, sizeof date, "%Y-%m-%dT%H:%M:%SZ", gmtime_r(&(time_t){server->created}, &(struct tm){0}));
    return json_pack("{s:o, s:s, s:I, s:s, s:s, s:o, s:s, s:s, s:I, s:I}", "id",
                     json_of_text(server->settings->name), "object", "model", "created",
                     (json_int_t)server->created, "owned_by", "yoke", "type", "model", "display_name",
                     json_of_text(server->settings->name), "created_at", date, "lifecycle", "active",
                     "max_input_tokens", context - 1, "max_model_len", context);
}

/* A rank that is loading has yet to tell most of this. */
static json_t *json_of_rank(const json_t *report, const struct capacity *used)
{
    static const char *const numbers[][2] = {
        {"pid", "pid"},          {"threads", "threads"},       {"first_layer", "first_layer"},
        {"layers", "layers"},    {"weights_bytes", "weights"}, {"cache_limit_bytes", "cache_limit"},
        {"added_bytes", "added"}};
    const struct kv_memory kv_memory = kv_memory_from_json(report);
    json_t *links = json_member(report, "links");
    json_t *rank = json_pack("{s:O, s:O, s:s, s:I, s:f, s:o}", "host", json_member(report, "host"), "state",
                             json_member(report, "state"), "device",
                             json_text(report, "device") ? json_text(report, "device") : "", "cache_bytes",
                             (json_int_t)cache_bytes(&kv_memory.footprint, used), "peak_memory",
                             json_number_value(json_member(report, "peak")) / 1e9, "links",
                             links ? json_incref(links) : json_new_array());
    for (size_t i = 0; i < COUNT_OF(numbers); i++)
        json_object_set_new(rank, numbers[i][0],
                            json_integer(json_integer_value(json_member(report, numbers[i][1]))));
    json_object_set_new(rank, "weight_error",
                        json_real(json_number_value(json_member(report, "weight_error"))));
    if (json_text(report, "fallbacks"))
        json_object_set(rank, "fallbacks", json_member(report, "fallbacks"));
    if (json_text(report, "remark"))
        json_object_set(rank, "remark", json_member(report, "remark"));
    if (!json_member(report, "pid"))
        json_object_set_new(rank, "pid", json_null());
    return rank;
}

static json_t *json_of_ranks(const struct server *server, const struct capacity *used)
{
    json_t *reports = heartbeat_read(server->worker_settings->heartbeat), *ranks = json_new_array();
    for (size_t rank = 0; rank < json_array_size(reports); rank++)
        list_add(ranks, json_of_rank(json_array_get(reports, rank), used));
    json_decref(reports);
    return ranks;
}

json_t *status_whole(struct server *server)
{
    struct engine_figures figures = engine_figures(&server->engine);
    return json_pack("{s:s, s:o, s:s, s:b, s:I, s:I, s:I, s:I, s:I, s:f, s:f, s:I, s:I, s:o, s:o, s:o}",
                     "version", YOKE_VERSION, "model", json_of_text(server->settings->name), "status",
                     status_health(server), "random_weights", server->worker_settings->random, "context",
                     (json_int_t)figures.context, "stages", (json_int_t)figures.stages, "concurrency",
                     (json_int_t)figures.sequences, "running", (json_int_t)figures.running, "waiting",
                     (json_int_t)figures.waiting, "prompt_tps", round(figures.computed.rate * 10) / 10,
                     "generation_tps", round(figures.generated.rate * 10) / 10, "cached_prompts",
                     (json_int_t)figures.kept_prompts, "cached_tokens", (json_int_t)figures.kept_tokens,
                     "speculation", json_of_speculation(figures.drafted, figures.accepted), "ranks",
                     json_of_ranks(server, &figures.used), "missing", status_missing(server));
}

static void describe(struct buffer *text, const char *name, const char *type, const char *help)
{
    buffer_print(text, "# HELP yoke_%s %s\n# TYPE yoke_%s %s\n", name, help, name, type);
}

static void add_metric(struct buffer *text, const char *name, const char *help, uint64_t value)
{
    describe(text, name, strstr(name, "_total") ? "counter" : "gauge", help);
    buffer_print(text, "yoke_%s %llu\n", name, (unsigned long long)value);
}

static void add_rank_metrics(struct buffer *text, const json_t *ranks)
{
    static const char *const gauges[][3] = {
        {"rank_up", "state", "Whether the rank answers."},
        {"rank_weights_bytes", "weights_bytes", "The weights that the rank holds."},
        {"rank_cache_bytes", "cache_bytes", "The rank's cache that is in use."},
        {"rank_cache_limit_bytes", "cache_limit_bytes", "What the rank's cache can grow to."}};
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

bool status_metrics(struct server *server, struct buffer *text)
{
    struct engine_figures figures = engine_figures(&server->engine);
    describe(text, "requests_total", "counter", "Requests to the model that have ended, by their status.");
    for (size_t status = 0; status < COUNT_OF(server->answered); status++)
        if (server->answered[status] || status == 200)
            buffer_print(text, "yoke_requests_total{status=\"%zu\"} %zu\n", status,
                         (size_t)server->answered[status]);
    add_metric(text, "requests_running", "Sequences that are being computed.", figures.running);
    add_metric(text, "requests_waiting", "Requests in the queue.", figures.waiting);
    add_metric(text, "prompt_tokens_total", "Tokens of prompts that were computed.", figures.computed.total);
    add_metric(text, "cached_tokens_total", "Tokens of prompts that came from the cache.", figures.cached);
    add_metric(text, "generated_tokens_total", "Tokens of replies.", figures.generated.total);
    add_metric(text, "guessed_tokens_total", "Guesses that were computed.", figures.drafted);
    add_metric(text, "accepted_tokens_total", "Guesses that were computed and right.", figures.accepted);
    add_metric(text, "preemptions_total", "Times that a sequence was paused for another.",
               figures.preemptions);
    add_metric(text, "request_memory_bytes", "Memory that requests hold beside the KV cache.",
               server->engine.request_memory.reserved);
    add_metric(text, "request_memory_limit_bytes", "The most that they may hold.",
               server->engine.request_memory.limit);
    add_metric(text, "restarts_total", "Times that the ranks were started again.", figures.restarts);
    add_metric(text, "cache_tokens", "Tokens of the prefixes that are kept.", figures.kept_tokens);
    describe(text, "time_to_first_token_seconds", "summary", "From joining the queue to the first token.");
    buffer_print(text,
                 "yoke_time_to_first_token_seconds_sum %.6f\nyoke_time_to_first_token_seconds_count %llu\n",
                 figures.first_token_seconds, (unsigned long long)figures.first_tokens);
    json_t *ranks = json_of_ranks(server, &figures.used);
    add_rank_metrics(text, ranks);
    json_decref(ranks);
    return !text->failed;
}
