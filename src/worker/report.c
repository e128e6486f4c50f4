#include "worker/report.h"

#include "base/json.h"
#include "base/system.h"
#include "worker/protocol.h"

static json_t *text_or_nothing(const char *text)
{
    return *text ? json_of_text(text) : NULL;
}

/* What the heartbeat and a report both tell. */
static json_t *holdings_of(const struct worker *worker)
{
    const struct device_info *info = device_info(worker->device);
    return json_pack("{s:o, s:I, s:I, s:I, s:f, s:o*, s:o*}", "device", json_of_text(info->name), "threads",
                     (json_int_t)worker->affinity.threads, "weights", (json_int_t)worker->weight_bytes,
                     "added", (json_int_t)info->added_bytes, "weight_error", info->weight_error, "fallbacks",
                     text_or_nothing(info->fallbacks), "remark", text_or_nothing(info->remark));
}

json_t *worker_figures(const struct worker *worker)
{
    const size_t *bounds = worker->plan.bounds + yoke_group_rank(worker->job) / worker->plan.tp_size;
    json_t *figures = kv_memory_to_json(&worker->kv_memory);
    json_object_update_new(figures, holdings_of(worker));
    json_object_update_new(
        figures, json_pack("{s:I, s:I, s:I}", "first_layer", (json_int_t)bounds[0], "layers",
                           (json_int_t)(bounds[1] - bounds[0]), "cache_limit",
                           (json_int_t)cache_bytes(&worker->kv_memory.footprint, &worker->capacity)));
    return figures;
}

static bool start_profile(struct worker *worker)
{
    const struct graph *graph = worker->rank_shard.parts[PART_LAYERS].output->graph;
    if (!(worker->profile = profile_create(graph, worker->settings->profile_events)))
        return false;
    runner_observe(worker->runners[PART_LAYERS], worker->profile, ACTIVITY_LAYERS);
    if (worker->runners[PART_HEAD])
        runner_observe(worker->runners[PART_HEAD], worker->profile, ACTIVITY_HEAD);
    return true;
}

/* All ranks measure at once, so that those on one machine share its memory as they will at work. */
bool worker_start_meters(struct worker *worker)
{
    if (!yoke_group_barrier(worker->job))
        return false;
    worker->limits = device_measure(worker->device);
    return yoke_group_barrier(worker->job) &&
           (group_local_rank(worker->job) > 0 || (worker->energy = energy_open())) &&
           (!worker->settings->profile_events || start_profile(worker));
}

static json_t *json_of_rates(double read_bytes, double quantized_products, double float_products)
{
    return json_pack("[f, f, f]", read_bytes, quantized_products, float_products);
}

static json_t *readings(const struct worker *worker)
{
    double clock = clock_now();
    struct work sum = {0};
    for (enum part_kind kind = 0; kind < PARTS && worker->runners[kind]; kind++) {
        struct work work = runner_work(worker->runners[kind]);
        sum.read_bytes += work.read_bytes;
        sum.quantized_products += work.quantized_products;
        sum.float_products += work.float_products;
    }
    const struct roofline *limits = &worker->limits;
    return json_pack("{s:f, s:o, s:o, s:o*, s:o*}", "clock", clock, "limits",
                     json_of_rates(limits->read_bytes, limits->quantized_products, limits->float_products),
                     "effort", json_of_rates(sum.read_bytes, sum.quantized_products, sum.float_products),
                     "energy", worker->energy ? energy_read(worker->energy) : NULL, "profile",
                     worker->profile ? profile_take(worker->profile) : NULL);
}

json_t *worker_report(const struct worker *worker, const struct capacity *used)
{
    json_t *report = worker->settings->metered ? readings(worker) : json_new_object(),
           *links = json_new_array();
    for (int peer = 0; peer < yoke_group_size(worker->job); peer++) {
        json_t *link =
            json_of_text(yoke_group_link(worker->job, peer)); /* NULL if a device's name is no UTF-8 */
        json_array_append_new(links, link ? link : json_null());
    }
    size_t waits = runner_synchronisations(worker->runners[PART_LAYERS]) +
                   runner_synchronisations(worker->runners[PART_HEAD]);
    const struct device_info *info = device_info(worker->device);
    json_t *figures = json_pack("{s:o, s:I, s:I, s:I, s:I, s:I}", "links", links, "cache",
                                (json_int_t)cache_bytes(&worker->kv_memory.footprint, used), "peak",
                                (json_int_t)system_peak_memory(), "synchronisations", (json_int_t)waits,
                                "total_synchronisations", (json_int_t)info->synchronisations, "expired_waits",
                                (json_int_t)info->expired_waits);
    if (json_object_update_new(report, figures) == 0 &&
        json_object_update_new(report, holdings_of(worker)) == 0)
        return report;
    json_decref(report);
    return NULL;
}
