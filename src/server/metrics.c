/* The status of a server's loaded models, in Prometheus' text format. */
#include <stdio.h>
#include <string.h>

#include "server/status.h"

static void describe(struct buffer *text, const char *name, const char *type, const char *help)
{
    buffer_print(text, "# HELP yoke_%s %s\n# TYPE yoke_%s %s\n", name, help, name, type);
}

/* A router's samples have their model's name as a label. `other` is another label, or NULL. */
static void add_name(struct buffer *text, const char *name, const json_t *status, const char *other)
{
    const char *model = json_text(status, "model");
    buffer_print(text, "yoke_%s%s%s", name, model || other ? "{" : "", model ? "model=\"" : "");
    for (const char *letter = model; letter && *letter; letter++)
        buffer_print(text, strchr("\"\\\n", *letter) ? "\\%c" : "%c", *letter == '\n' ? 'n' : *letter);
    buffer_print(text, "%s%s%s ",
                 !model  ? ""
                 : other ? "\","
                         : "\"",
                 other ? other : "", model || other ? "}" : "");
}

static void add_first_token_metrics(struct buffer *text, const json_t *statuses)
{
    describe(text, "time_to_first_token_seconds", "summary", "From joining the queue to the first token.");
    for (size_t model = 0; model < json_array_size(statuses); model++) {
        const json_t *status = json_array_get(statuses, model), *counters = json_member(status, "counters");
        add_name(text, "time_to_first_token_seconds_sum", status, NULL);
        buffer_print(text, "%.6f\n", json_number_value(json_member(counters, "first_token_seconds")));
        add_name(text, "time_to_first_token_seconds_count", status, NULL);
        buffer_print(text, "%lld\n", json_integer_value(json_member(counters, "first_tokens")));
    }
}

static void add_engine_metrics(struct buffer *text, const json_t *statuses)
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
    for (size_t i = 0; i < COUNT_OF(metrics); i++) {
        describe(text, metrics[i].name, strstr(metrics[i].name, "_total") ? "counter" : "gauge",
                 metrics[i].help);
        for (size_t model = 0; model < json_array_size(statuses); model++) {
            const json_t *status = json_array_get(statuses, model),
                         *holder = metrics[i].is_counter ? json_member(status, "counters") : status;
            add_name(text, metrics[i].name, status, NULL);
            buffer_print(text, "%lld\n", json_integer_value(json_member(holder, metrics[i].member)));
        }
    }
}

static void add_rank_gauge(struct buffer *text, const json_t *status, const char *name, const char *member)
{
    const json_t *ranks = json_member(status, "ranks");
    for (size_t rank = 0; rank < json_array_size(ranks); rank++) {
        const json_t *figures = json_array_get(ranks, rank), *value = json_member(figures, member);
        char label[32];
        snprintf(label, sizeof label, "rank=\"%zu\"", rank);
        add_name(text, name, status, label);
        buffer_print(text, "%lld\n",
                     json_is_string(value) ? json_text_is(figures, member, "ready")
                                           : json_integer_value(value));
    }
}

static void add_rank_metrics(struct buffer *text, const json_t *statuses)
{
    static const char *const gauges[][3] = {
        {"rank_up", "state", "Whether the rank answers."},
        {"rank_weights_bytes", "weights_bytes", "The weights that the rank holds."},
        {"rank_cache_bytes", "cache_bytes", "The rank's KV cache that is in use."},
        {"rank_cache_limit_bytes", "cache_limit_bytes", "What the rank's KV cache can grow to."}};
    for (size_t i = 0; i < COUNT_OF(gauges); i++) {
        describe(text, gauges[i][0], "gauge", gauges[i][2]);
        for (size_t model = 0; model < json_array_size(statuses); model++)
            add_rank_gauge(text, json_array_get(statuses, model), gauges[i][0], gauges[i][1]);
    }
}

bool status_metrics(const struct server *server, struct buffer *text)
{
    describe(text, "requests_total", "counter", "Requests to the model that have ended, by their status.");
    for (size_t status = 0; status < COUNT_OF(server->answered); status++)
        if (server->answered[status] || status == 200)
            buffer_print(text, "yoke_requests_total{status=\"%zu\"} %zu\n", status,
                         (size_t)server->answered[status]);
    json_t *statuses = json_new_array();
    bool ok = true;
    for (size_t model = 0; ok && model < status_model_count(server); model++) {
        json_t *status = status_of_model(server, model);
        ok = status;
        if (!server->catalog)
            json_object_del(status, "model");
        if (json_member(status, "ranks"))
            json_array_append(statuses, status);
        json_decref(status);
    }
    add_engine_metrics(text, statuses);
    add_first_token_metrics(text, statuses);
    add_rank_metrics(text, statuses);
    json_decref(statuses);
    return ok && !text->failed;
}
