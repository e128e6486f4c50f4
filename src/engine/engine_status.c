/* The engine's health, load, ranks and counters, as JSON. */
#include <math.h>

#include "base/json_fields.h"
#include "engine/engine.h"
#include "text/output_parser/tool_format.h"
#include "worker/speculator.h"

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

static json_t *json_of_ranks(const struct engine *engine, const struct capacity *used)
{
    json_t *reports = heartbeat_read(engine->worker_settings->heartbeat), *ranks = json_new_array();
    for (size_t rank = 0; rank < json_array_size(reports); rank++)
        list_add(ranks, json_of_rank(json_array_get(reports, rank), used));
    json_decref(reports);
    return ranks;
}

static bool check_ranks(const json_t *ranks)
{
    for (size_t i = 0; i < json_array_size(ranks); i++) {
        const json_t *rank = json_array_get(ranks, i);
        if (!json_text_is(rank, "state", "ready"))
            return failure("rank %zu on %s is %s", i, json_text(rank, "host"), json_text(rank, "state"));
    }
    return true;
}

/* Unless it is "ok", the thread's error says why. */
static const char *health_of(const struct engine_stats *stats, const json_t *recovery, const json_t *ranks)
{
    const char *outage = json_text(recovery, "reason");
    error_set("%s", outage                           ? outage
                    : stats->state == ENGINE_LOADING ? "the model is still loading"
                                                     : SHUTTING_DOWN);
    if (stats->state == ENGINE_LOADING)
        return "loading";
    if (outage || (stats->sequences && !check_ranks(ranks)))
        return "unhealthy";
    return stats->state == ENGINE_READY ? "ok" : "draining";
}

static json_t *json_of_counters(const struct engine *engine, const struct engine_stats *stats)
{
    return json_pack(
        "{s:I, s:I, s:I, s:I, s:I, s:I, s:I, s:I, s:f, s:I, s:I, s:I, s:I}", "prompt_tokens",
        (json_int_t)stats->computed.total, "cached_tokens", (json_int_t)stats->cached, "generated_tokens",
        (json_int_t)stats->generated.total, "draft_tokens", (json_int_t)stats->drafted, "accepted_tokens",
        (json_int_t)stats->accepted, "preemptions", (json_int_t)stats->preemptions, "restarts",
        (json_int_t)stats->restarts, "first_tokens", (json_int_t)stats->first_tokens, "first_token_seconds",
        stats->first_token_seconds, "request_memory_bytes", (json_int_t)engine->request_memory.reserved,
        "request_memory_limit_bytes", (json_int_t)engine->request_memory.limit, "encoded_images",
        (json_int_t)stats->encoded_images, "disk_cached_tokens", (json_int_t)stats->disk_tokens);
}

json_t *engine_describe_model(const struct model *model, const struct tool_format *tool_format)
{
    bool embeds = model->pooling.mode && !model->pooling.score;
    return json_pack("{s:o, s:s, s:b, s:I, s:o*}", "model_type", json_of_text(model->type), "task",
                     pooling_task(&model->pooling), "reasoning", tool_format && tool_format->reasons,
                     "max_image_tokens", (json_int_t)model->most_image_tokens, "dimensions",
                     embeds ? json_integer((json_int_t)model->decoder.hidden) : NULL);
}

json_t *engine_status(struct engine *engine)
{
    const struct engine_stats stats = engine_stats(engine);
    json_t *recovery = recovery_status(engine->recovery), *ranks = json_of_ranks(engine, &stats.used);
    const char *health = health_of(&stats, recovery, ranks);
    json_t *status = json_pack(
        "{s:s, s:o*, s:b, s:I, s:I, s:I, s:I, s:I, s:f, s:f, s:I, s:I, s:o, s:o, s:O, s:o}", "status", health,
        "reason", strcmp(health, "ok") == 0 ? NULL : json_of_text(error_message()), "random_weights",
        engine->worker_settings->random, "context", (json_int_t)stats.context, "stages",
        (json_int_t)stats.stages, "concurrency", (json_int_t)stats.sequences, "running",
        (json_int_t)stats.running, "waiting", (json_int_t)stats.waiting, "prompt_tps",
        round(stats.computed.rate * 10) / 10, "generation_tps", round(stats.generated.rate * 10) / 10,
        "cached_prompts", (json_int_t)stats.kept_prompts, "cached_tokens", (json_int_t)stats.kept_tokens,
        "speculation", json_of_speculation(stats.drafted, stats.accepted), "ranks", ranks, "missing",
        json_member(recovery, "missing"), "counters", json_of_counters(engine, &stats));
    json_object_update_new(status, engine_describe_model(engine->model, engine->tool_format));
    json_decref(recovery);
    return status;
}
