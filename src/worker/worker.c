#include "worker/worker.h"

#include <math.h>
#include <stdlib.h>

#include "base/json.h"
#include "base/random.h"
#include "base/system.h"
#include "comm/job_env.h"
#include "fetch/weight_message.h"
#include "hub/gguf_files.h"
#include "models/draft_head.h"
#include "models/fingerprint.h"
#include "models/locate.h"
#include "models/mtp.h"
#include "worker/protocol.h"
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
static bool prepare_device(struct worker *worker)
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

static struct model_source source_of(const struct worker *worker, const char *folder, bool is_draft)
{
    const struct worker_settings *settings = worker->settings;
    return (struct model_source){folder,
                                 settings->random,
                                 settings->quantize,
                                 settings->exceptions,
                                 is_draft ? NULL : worker->adapter,
                                 is_draft};
}

static struct model *open_model(const struct worker *worker, const char *folder, struct store *store,
                                json_t *config)
{
    struct model_source source = source_of(worker, folder, false);
    return model_open_with(&source, store, config);
}

/* Random weights need no more than such a file. */
static bool is_bare_config(const struct worker_settings *settings, const char *name)
{
    return settings->random && file_exists(name) && !gguf_is_file(name);
}

static struct model *open_named(const struct worker *worker, const char *name)
{
    const struct worker_settings *settings = worker->settings;
    struct store *store = NULL;
    struct model *model;
    if (is_bare_config(settings, name)) {
        json_t *config = json_read(name);
        model = config ? open_model(worker, name, NULL, config) : NULL;
        json_decref(config);
        return model;
    }
    char *folder = model_locate(name, settings->random ? HUB_TEXT : HUB_ALL, &store, settings->progress,
                                settings->context);
    model = folder ? open_model(worker, folder, store, NULL) : NULL;
    free(folder);
    return model;
}

bool worker_open(struct worker *worker, const struct worker_settings *settings, yoke_group *job)
{
    worker->settings = settings;
    worker->job = job;
    return prepare_device(worker) &&
           (!settings->adapter || (worker->adapter = adapter_open(settings->adapter))) &&
           (worker->model = open_named(worker, settings->model)) &&
           (!worker->model->family->is_encoder || worker_unload(worker));
}

bool worker_add_draft(struct worker *worker)
{
    const struct worker_settings *settings = worker->settings;
    const char *name = settings->speculation.draft_model;
    bool is_config = is_bare_config(settings, name);
    struct store *store = NULL;
    char *folder = is_config ? format_text("%s", name)
                             : model_locate(name, settings->random ? HUB_TEXT : HUB_DRAFT, &store,
                                            settings->progress, settings->context);
    json_t *config = !folder ? NULL : is_config ? json_read(name) : draft_read_config(folder);
    struct model_source source = source_of(worker, folder, true);
    if (!config)
        store_close(store);
    bool ok = config && (is_draft_head(config)
                             ? model_add_draft_head(worker->model, &source, store, config)
                             : model_add_draft(worker->model,
                                               model_open_with(&source, store, is_config ? config : NULL)));
    json_decref(config);
    free(folder);
    return ok || failure_within("the draft");
}

static json_t *describe_speculator(const struct speculator *speculator)
{
    const struct draft_head *head = speculator->head;
    return !head ? json_boolean(speculator->input != NULL)
                 : json_pack("{s:O, s:o, s:o*}", "config", head->config, "folder",
                             json_of_text(head->checkpoint.folder), "manifest",
                             head->checkpoint.store ? store_describe(head->checkpoint.store) : NULL);
}

/* True stands for the MTP layer. */
static bool join_speculator(struct worker *worker, const json_t *description)
{
    if (!json_text(description, "folder"))
        return !json_is_true(description) || model_add_mtp(worker->model);
    struct model_source source = source_of(worker, json_text(description, "folder"), true);
    json_t *manifest = json_member(description, "manifest");
    struct store *store = manifest ? store_join(manifest, weight_message_ask_leader, worker->job) : NULL;
    return ((store || !manifest) &&
            model_add_draft_head(worker->model, &source, store, json_member(description, "config"))) ||
           failure_within("the draft");
}

json_t *worker_stamp(const struct worker *worker)
{
    const struct store *store = worker->model ? worker->model->checkpoint.store : NULL;
    return json_integer(store ? (json_int_t)store_stamp(store) : 0);
}

uint64_t worker_identity(const struct worker *worker)
{
    const struct model *model = worker->model;
    uint64_t hash = random_bits(random_bits(model_fingerprint(model), model_hash_configs(model)),
                                model->speculator.input != NULL);
    for (size_t kind = 0; kind < STORE_KINDS; kind++) {
        const struct store *store = model_store(model, kind);
        if (store)
            hash = store->commit ? hash_bytes(hash, store->commit, strlen(store->commit))
                                 : random_bits(hash, store_stamp(store));
    }
    return hash;
}

json_t *worker_manifest(struct worker *worker)
{
    const struct model *model = worker->model;
    const struct store *store = model->checkpoint.store;
    if (store && !store->commit && !worker->fingerprint &&
        !model_quick_fingerprint(model, &worker->fingerprint))
        return NULL;
    json_t *model_manifest = json_pack(
        "{s:I, s:O, s:O*, s:o*, s:I, s:I, s:o, s:o}", "identity", (json_int_t)worker_identity(worker),
        "config", model->config, "stamps", worker->stamps, "manifest", store ? store_describe(store) : NULL,
        "glance", (json_int_t)worker->fingerprint, "fingerprint", (json_int_t)model_fingerprint(model),
        "speculator", describe_speculator(&model->speculator), "adapter",
        model_store(model, STORE_ADAPTER) ? adapter_describe(worker->adapter) : json_null());
    if (!model_manifest)
        error_set("out of memory");
    return model_manifest;
}

static bool is_same(const json_t *model_manifest, const char *key, uint64_t own)
{
    return json_integer_value(json_member(model_manifest, key)) == (json_int_t)own;
}

static bool check_folder(const struct worker *worker, const json_t *model_manifest)
{
    uint64_t fingerprint;
    return model_quick_fingerprint(worker->model, &fingerprint) &&
           (is_same(model_manifest, "glance", fingerprint) ||
            failure(
                "the folder %s has another config or other weights there than on rank 0; move it away, and "
                "rank 0 streams its own",
                worker->settings->model));
}

static const json_t *own_stamps(const struct worker *worker, const json_t *model_manifest)
{
    return json_member(json_member(model_manifest, "stamps"),
                       group_host(worker->job, yoke_group_rank(worker->job)));
}

/* Whether this rank's whole files are ones that its host has loaded from, if it has. */
static bool has_original_files(const struct store *store, const json_t *stamps)
{
    for (size_t i = 0; i < json_array_size(stamps); i++)
        if (json_integer_value(json_array_get(stamps, i)) == (json_int_t)store_stamp(store))
            return true;
    return !stamps;
}

/* A folder or GGUF file of the same name serves if it holds a whole model. */
static struct model *open_own_folder(const struct worker *worker, const json_t *model_manifest)
{
    const char *name = worker->settings->model;
    bool is_gguf = json_member(json_member(model_manifest, "manifest"), "container");
    json_t *config =
        is_gguf || own_stamps(worker, model_manifest) ? json_member(model_manifest, "config") : NULL;
    struct store *store = NULL;
    bool found = is_gguf ? gguf_find_local(name, &store) && store : folder_exists(name);
    struct model *model = found ? open_model(worker, name, store, config) : NULL;
    if (!model || has_original_files(model->checkpoint.store, own_stamps(worker, model_manifest)))
        return model;
    model_close(model);
    return NULL;
}

/* An id means the commit that rank 0 found. */
static bool open_introduced(struct worker *worker, const json_t *model_manifest)
{
    const struct worker_settings *settings = worker->settings;
    const char *name = settings->model;
    json_t *manifest = json_member(model_manifest, "manifest"),
           *config = json_member(model_manifest, "config");
    if (!config || !manifest != settings->random)
        return failure("--random-weights must be given to all ranks or to none");
    if (!manifest)
        return (worker->model = open_model(worker, name, NULL, config));
    if (!json_member(manifest, "commit") && (worker->model = open_own_folder(worker, model_manifest)))
        return check_folder(worker, model_manifest);
    struct store *store = store_open(json_deep_copy(manifest), true);
    if (store && store->commit && !has_original_files(store, own_stamps(worker, model_manifest))) {
        store_close(store);
        store = store_open(json_incref(manifest), false);
    }
    if (!store)
        return false;
    store->supplier = weight_message_ask_leader;
    store->context = worker->job;
    return (worker->model = open_model(worker, name, store, config));
}

bool worker_join(struct worker *worker, const struct worker_settings *settings, yoke_group *job,
                 const json_t *model_manifest)
{
    const json_t *adapter = json_member(model_manifest, "adapter");
    worker->settings = settings;
    worker->job = job;
    return (!adapter || (worker->adapter = adapter_join(adapter, weight_message_ask_leader, job))) &&
           open_introduced(worker, model_manifest) && prepare_device(worker) &&
           join_speculator(worker, json_member(model_manifest, "speculator")) &&
           (is_same(model_manifest, "fingerprint", model_fingerprint(worker->model)) ||
            failure("%s is another model there than on rank 0, or has other formats", settings->model));
}

bool worker_fetch(struct worker *worker, bool pulling, struct fetch_stats *fetches)
{
    const struct fetch_settings settings = {.job = worker->job,
                                            .model = worker->model,
                                            .rank_shard = &worker->rank_shard,
                                            .tp_size = worker->plan.tp_size,
                                            .threads = worker->affinity.threads,
                                            .pulling = pulling,
                                            .verifies = pulling && !worker->settings->trusts_slices,
                                            .progress = worker->settings->progress,
                                            .context = worker->settings->context};
    return fetch_run(&settings, fetches);
}

bool worker_await_answer(const struct worker *worker, int rank, struct buffer *message, double deadline)
{
    struct buffer reply = {0};
    struct weight_message request;
    bool ok;
    while ((ok = group_receive(worker->job, rank, message, deadline - clock_now())) &&
           message_kind(message) == MESSAGE_ASK_BYTES &&
           (ok = read_weight_message(message, &request) &&
                 weight_message_serve(model_store(worker->model, request.store), &request, &reply) &&
                 group_send(worker->job, rank, reply.data, reply.size)))
        continue;
    buffer_free(&reply);
    return ok;
}

bool worker_complete_files(const struct worker *worker, uint64_t *fetched)
{
    struct store *store = worker->model->checkpoint.store;
    *fetched = 0;
    if (!store || yoke_group_size(worker->job) > 1 || store->offline || store_is_whole(store) ||
        store_has_slices(store))
        return true;
    for (size_t i = 0; i < store->count; i++)
        *fetched += store->shards[i].whole ? 0 : store->shards[i].size;
    return hub_complete(store, worker->settings->progress, worker->settings->context);
}

bool worker_has_files(const struct worker *worker)
{
    for (size_t kind = 0; worker->model && kind < STORE_KINDS; kind++)
        if (model_store(worker->model, kind) && !store_is_whole(model_store(worker->model, kind)))
            return false;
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

static json_t *figures_of(const struct worker *worker)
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
        heartbeat_publish(worker->settings->heartbeat, figures_of(worker));
    return worker->loaded;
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
static bool start_meters(struct worker *worker)
{
    if (!yoke_group_barrier(worker->job))
        return false;
    worker->limits = device_measure(worker->device);
    return yoke_group_barrier(worker->job) &&
           (group_local_rank(worker->job) > 0 || (worker->energy = energy_open())) &&
           (!worker->settings->profile_events || start_profile(worker));
}

bool worker_start(struct worker *worker)
{
    if (worker->settings->metered && !start_meters(worker))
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

void worker_rejoin(struct worker *worker, yoke_group *job)
{
    worker->job = job;
    for (size_t kind = 0; kind < STORE_KINDS; kind++) {
        struct store *store = model_store(worker->model, kind);
        if (store && store->supplier == weight_message_ask_leader)
            store->context = job;
    }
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
    return prepare_device(worker);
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
