#include "worker/worker.h"

#include <math.h>
#include <stdlib.h>

#include "base/system.h"
#include "comm/job_env.h"
#include "worker/report.h"
#include "worker/vision_setup.h"

bool worker_plan_affinity(struct affinity *affinity, struct device_settings *device,
                          const struct worker_settings *settings, const yoke_group *job)
{
    struct affinity_wish wish = {group_local_rank(job), group_local_size(job), settings->threads,
                                 system_quota("")};
    const char *usual = getenv("YOKE_DEVICE");
    bool ok = affinity_plan(affinity, system_topology(), &wish);
    *device = (struct device_settings){
        .threads = affinity->threads,
        .precise = settings->precise,
        .kv_bits = settings->kv_bits,
        .affinity = affinity,
        .name = settings->device  ? settings->device
                : usual && *usual ? usual
                                  : "auto",
        .local_rank = group_local_rank(job),
        .local_size = group_local_size(job),
    };
    return ok;
}

/* An encoder is always precise: it has no KV cache to save on, and F16 keys move a reranker's scores by 1e-3.
 */
bool worker_prepare_device(struct worker *worker)
{
    const struct worker_settings *settings = worker->settings;
    struct device_settings *device = &worker->device_settings;
    if (!worker_plan_affinity(&worker->affinity, device, settings, worker->job))
        return false;
    if (worker->model && worker->model->family->is_encoder) {
        device->precise = true;
        device->kv_bits = 0;
    }
    device->watchdog = heartbeat_watchdog(settings->heartbeat);
    if (!(worker->device = device_create(device)))
        return false;
    size_t own = device_info(worker->device)->memory;
    worker->memory_limit = settings->memory_limit ? settings->memory_limit : own ? own : system_memory();
    return true;
}

/* Shares out what is left beside the weights and scratch. Under `ulimit -v` the KV cache counts even while it
 * is untouched, and so do the threads' stacks. A server's cache grows until it is full, so without a limit it
 * leaves memory to other ranks and programs. */
static void share_memory(struct worker *worker, size_t taken)
{
    enum { LEAST_REQUEST_BYTES = 2 << 20, MOST_REQUEST_BYTES = 1 << 30 }; /* the overhead has the first */
    const struct worker_settings *settings = worker->settings;
    bool in_host = !device_info(worker->device)->memory;
    size_t space = system_address_space(), mappable = (space - smaller(taken, space)) / 2;
    size_t left = smaller(worker->memory_limit - taken, in_host ? mappable : SIZE_MAX);
    size_t ranks = group_local_size(worker->job), share = worker->memory_limit / ranks;
    bool limited = settings->memory_limit && in_host;
    size_t requests =
        limited ? left / 3 : smaller(larger(in_host ? left / 4 : 0, system_memory() / 32), mappable / 3);
    requests =
        settings->serving && yoke_group_rank(worker->job) == 0 ? smaller(requests, MOST_REQUEST_BYTES) : 0;
    worker->request_bytes = larger(requests, LEAST_REQUEST_BYTES);
    if (settings->serving && !settings->memory_limit)
        worker->kv_memory.bytes =
            larger(smaller(share - smaller(taken, share), left), left / ranks / 4) / 4 * 3;
    else
        worker->kv_memory.bytes = left - (limited ? requests : 0);
}

bool worker_assign(struct worker *worker, const struct capacity *least)
{
    const struct subgraph *parts = worker->rank_shard.parts;
    const size_t rank = yoke_group_rank(worker->job),
                 *bounds = worker->plan.bounds + rank / worker->plan.tp_size;
    struct footprint head, *layers = &worker->kv_memory.footprint;
    const struct device_traits *traits = &device_info(worker->device)->traits;
    struct tower_memory tower;
    if (!plan_rank_shard(&worker->plan, worker->model, rank, &worker->rank_shard) ||
        !rank_shard_footprint(&worker->rank_shard, traits, least->rows, layers, &head) ||
        !tower_memory_of(model_tower(worker->model), traits, PLANNED_IMAGE_TOKENS, &tower))
        return false;
    worker->weight_bytes =
        subgraphs_cost(parts, COUNT_OF(worker->rank_shard.parts)).weight_bytes + tower.weights;
    size_t cache = cache_bytes(layers, least);
    size_t other = layers->scratch + layers->padding + head.scratch + head.padding + tower.padding +
                   tower.activations + cache + plan_overhead(&worker->plan, worker->model, rank);
    if (worker->weight_bytes + other > worker->memory_limit)
        return failure(
            "the model does not fit: %zu layers need %.3g GB of weights and %.3g GB beside them, but the "
            "memory limit is %.3g GB; add ranks, or use --quantize",
            bounds[1] - bounds[0], (double)worker->weight_bytes / 1e9, (double)other / 1e9,
            (double)worker->memory_limit / 1e9);
    share_memory(worker, worker->weight_bytes + other);
    worker->kv_memory.bytes += cache;
    return true;
}

static struct runner_settings runner_settings_for(const struct worker *worker, enum part_kind kind)
{
    const struct model *draft_model =
        kind >= PART_DRAFT_LAYERS ? worker->model->speculator.draft_model : NULL;
    bool alone = yoke_group_size(worker->job) == 1, shared = worker_sharers(worker, kind) > 1;
    struct runner_settings settings = {
        .program = {worker->capacity, .shares_tokens = shared},
        .heartbeat = worker->settings->heartbeat,
        /* A draft token that is NaN or Inf is only wrong, and so no rank's fault. */
        .reports_nonfinite = !alone && kind < PART_DRAFT_LAYERS,
        .stall_seconds = alone ? STALL_TIMEOUTS * group_job_env(worker->job)->timeout : 0,
    };
    if (is_head(kind)) {
        size_t vocabulary = (draft_model ? draft_model : worker->model)->decoder.output_width;
        settings.program =
            (struct program_settings){.capacity.rows = HEAD_ROWS,
                                      .vocabulary = yoke_group_rank(worker->job) == 0 ? vocabulary : 0,
                                      .gathers_logits = shared};
    }
    return settings;
}

static void free_runners(struct worker *worker)
{
    for (enum part_kind kind = 0; kind < PARTS; kind++) {
        runner_free(worker->runners[kind]);
        worker->runners[kind] = NULL;
    }
    worker->kv_epoch = 0;
}

bool worker_load(struct worker *worker, const struct capacity *capacity)
{
    const struct subgraph *parts = worker->rank_shard.parts;
    struct watchdog *watchdog =
        yoke_group_size(worker->job) > 1 ? heartbeat_watchdog(worker->settings->heartbeat) : NULL;
    if (memcmp(&worker->capacity, capacity, sizeof *capacity) != 0)
        free_runners(worker);
    worker->capacity = *capacity;
    if (watchdog)
        watchdog->armed = true;
    bool ok = true;
    for (enum part_kind kind = 0; ok && kind < PARTS && parts[kind].output; kind++) {
        struct runner_settings settings = runner_settings_for(worker, kind);
        ok = worker->runners[kind] ||
             (worker->runners[kind] = runner_create(worker->device, &parts[kind], &settings));
    }
    if (watchdog)
        watchdog->armed = false;
    if ((worker->loaded = ok && vision_load(worker)))
        heartbeat_publish(worker->settings->heartbeat, worker_figures(worker));
    return worker->loaded;
}

bool worker_start(struct worker *worker)
{
    if (worker->settings->metered && !worker_start_meters(worker))
        return false;
    if (worker->plan.tp_size == 1)
        return true;
    yoke_group_set_timeout(worker->job, INFINITY);
    worker->peers =
        yoke_group_split(worker->job, yoke_group_rank(worker->job) / (int)worker->plan.tp_size, 0);
    for (enum part_kind kind = 0; kind < PARTS && worker->runners[kind]; kind++)
        runner_connect(worker->runners[kind], worker->peers);
    return worker->peers;
}

bool worker_submit_head(struct worker *worker, enum part_kind head, const float *states, const uint32_t *rows,
                        size_t count, bool downloads)
{
    const struct program *source = states ? NULL : runner_program(worker->runners[PART_LAYERS]);
    return runner_submit(worker->runners[head], &(struct submission){&(struct step){.rows = count}, states,
                                                                     source, rows, downloads});
}

void worker_leave_job(struct worker *worker)
{
    struct saved_error saved = error_save();
    bool busy = false;
    if (worker->device && (!device_poll(worker->device, &busy) || busy)) {
        if (worker->peers) /* they will never join the queued steps' collectives */
            group_abandon(worker->peers, "the job has ended");
        free_runners(worker);
    }
    for (enum part_kind kind = 0; kind < PARTS && worker->runners[kind]; kind++)
        runner_connect(worker->runners[kind], NULL);
    yoke_group_leave(worker->peers);
    worker->job = worker->peers = NULL;
    error_restore(&saved);
}

static void free_weights(struct worker *worker)
{
    free_runners(worker);
    image_encoder_free(worker->image_encoder);
    worker->image_encoder = NULL;
    device_free(worker->device);
    affinity_free(&worker->affinity);
    rank_shard_free(&worker->rank_shard);
    worker->device = NULL;
    worker->affinity = (struct affinity){0};
    worker->rank_shard = (struct rank_shard){0};
    worker->loaded = false;
}

bool worker_unload(struct worker *worker)
{
    free_weights(worker);
    return worker_prepare_device(worker);
}

void worker_close(struct worker *worker)
{
    worker_leave_job(worker);
    free_weights(worker);
    profile_free(worker->profile);
    energy_close(worker->energy);
    model_close(worker->model);
    adapter_close(worker->adapter);
    json_decref(worker->stamps);
    *worker = (struct worker){0};
}
