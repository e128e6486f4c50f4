#include "server/status.h"

#include <math.h>
#include <time.h>

#include "server/fields.h"

const char *status_health(struct server *server)
{
    enum batcher_state state = batcher_figures(&server->batcher).state;
    if (state == BATCHER_LOADING) {
        error_set("the model is still loading");
        return "loading";
    }
    if (batcher_await(&server->batcher, 0) && !server_check_ranks(server, SILENT_SECONDS))
        return "unhealthy";
    if (state != BATCHER_READY)
        error_set("the server is shutting down");
    return state == BATCHER_READY ? "ok" : "draining";
}

/* With the members of OpenAI and Anthropic, and vLLM's for the context. */
json_t *status_model(const struct server *server)
{
    json_int_t context = (json_int_t)server_leader(server)->budget.context;
    char date[32];
    strftime(date, sizeof date, "%Y-%m-%dT%H:%M:%SZ", gmtime_r(&(time_t){server->created}, &(struct tm){0}));
    return json_pack("{s:o, s:s, s:I, s:s, s:s, s:o, s:s, s:s, s:I, s:I}", "id",
                     json_of_text(server->settings->name), "object", "model", "created",
                     (json_int_t)server->created, "owned_by", "yoke", "type", "model", "display_name",
                     json_of_text(server->settings->name), "created_at", date, "lifecycle", "active",
                     "max_input_tokens", context - 1, "max_model_len", context);
}

static json_t *json_of_rank(const struct leader *leader, int rank, const json_t *report,
                            const struct capacity *used)
{
    const struct plan *plan = &leader->stage.plan;
    const size_t *bounds = plan->bounds + rank / plan->width;
    const struct footprint *footprint = &leader->rooms[rank].footprint;
    const char *state = json_member(report, "lost")                                           ? "lost"
                        : json_number_value(json_member(report, "silence")) >= SILENT_SECONDS ? "silent"
                                                                                              : "ready";
    return json_pack(
        "{s:o, s:O, s:s, s:O, s:O, s:I, s:I, s:O, s:I, s:I, s:f, s:O}", "host",
        json_of_text(group_host(leader->group, rank)), "pid", json_member(report, "pid"), "state", state,
        "device", json_member(report, "device"), "threads", json_member(report, "threads"), "first_layer",
        (json_int_t)bounds[0], "layers", (json_int_t)(bounds[1] - bounds[0]), "weights_bytes",
        json_member(report, "weights"), "cache_bytes", (json_int_t)cache_bytes(footprint, used),
        "cache_limit_bytes", (json_int_t)cache_bytes(footprint, &leader->budget.capacity), "peak_memory",
        json_number_value(json_member(report, "peak")) / 1e9, "links", json_member(report, "links"));
}

static json_t *json_of_ranks(const struct leader *leader, const struct capacity *used)
{
    json_t *reports = pulse_read(leader->stage.pulse), *ranks = json_array();
    for (int rank = 0; rank < (int)json_array_size(reports); rank++)
        list_add(ranks, json_of_rank(leader, rank, json_array_get(reports, rank), used));
    json_decref(reports);
    return ranks;
}

json_t *status_whole(struct server *server)
{
    const struct leader *leader = server_leader(server);
    struct batcher_figures figures = batcher_figures(&server->batcher);
    return json_pack(
        "{s:s, s:o, s:s, s:b, s:I, s:I, s:I, s:I, s:I, s:f, s:f, s:I, s:I, s:o}", "version", YOKE_VERSION,
        "model", json_of_text(server->settings->name), "status", status_health(server), "random_weights",
        leader->stage.settings->random, "context", (json_int_t)leader->budget.context, "stages",
        (json_int_t)leader->stage.plan.stages, "concurrency", (json_int_t)leader->budget.sequences, "running",
        (json_int_t)figures.running, "waiting", (json_int_t)figures.waiting, "prompt_tps",
        round(figures.computed.rate * 10) / 10, "generation_tps", round(figures.generated.rate * 10) / 10,
        "cached_prompts", (json_int_t)figures.kept_prompts, "cached_tokens", (json_int_t)figures.kept_tokens,
        "ranks", json_of_ranks(leader, &figures.used));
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
    struct batcher_figures figures = batcher_figures(&server->batcher);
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
    add_metric(text, "cache_tokens", "Tokens of the prefixes that are kept.", figures.kept_tokens);
    describe(text, "time_to_first_token_seconds", "summary", "From joining the queue to the first token.");
    buffer_print(text,
                 "yoke_time_to_first_token_seconds_sum %.6f\nyoke_time_to_first_token_seconds_count %llu\n",
                 figures.first_token_seconds, (unsigned long long)figures.first_tokens);
    json_t *ranks = json_of_ranks(server_leader(server), &figures.used);
    add_rank_metrics(text, ranks);
    json_decref(ranks);
    return !text->failed;
}
