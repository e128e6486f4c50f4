#include "worker/worker.h"

#include <math.h>
#include <stdlib.h>

#include "base/json.h"
#include "base/system.h"
#include "comm/job_env.h"
#include "fetch/weight_message.h"
#include "models/identity.h"
#include "worker/protocol.h"

bool stage_seat(struct seating *seating, struct device_settings *device,
                const struct stage_settings *settings, const yoke_group *job)
{
    struct seating_wish wish = {group_local_rank(job), group_local_size(job), settings->threads,
                                system_quota("")};
    const char *usual = getenv("YOKE_DEVICE");
    bool ok = seating_plan(seating, system_topology(), &wish);
    *device = (struct device_settings){
        .threads = seating->threads,
        .precise = settings->precise,
        .kv_bits = settings->kv_bits,
        .seating = seating,
        .name = settings->device  ? settings->device
                : usual && *usual ? usual
                                  : "auto",
        .local_rank = group_local_rank(job),
        .local_size = group_local_size(job),
    };
    return ok;
}

static bool prepare_device(struct worker *stage, const struct stage_settings *settings, yoke_group *job)
{
    struct device_settings device;
    stage->settings = settings;
    stage->job = job;
    if (!stage_seat(&stage->seating, &device, settings, job))
        return false;
    device.vigil = pulse_vigil(settings->pulse);
    if (!(stage->device = device_create(&device)))
        return false;
    size_t own = device_facts(stage->device)->memory;
    stage->memory_limit = settings->memory_limit ? settings->memory_limit : own ? own : system_memory();
    return true;
}

static struct model *open_model(const struct worker *stage, const char *folder, bool is_draft,
                                struct store *store, json_t *config)
{
    const struct stage_settings *settings = stage->settings;
    struct model_source source = {
        folder,  settings->random, settings->quantize, settings->exceptions, is_draft ? NULL : stage->adapter,
        is_draft};
    return model_open_with(&source, store, config);
}

static struct model *open_named(const struct worker *stage, const char *name, bool is_draft)
{
    const struct stage_settings *settings = stage->settings;
    struct store *store = NULL;
    struct model *model;
    if (settings->random && file_exists(name)) {
        json_t *config = json_read(name);
        model = config ? open_model(stage, name, is_draft, NULL, config) : NULL;
        json_decref(config);
        return model;
    }
    char *folder =
        settings->random || is_draft
            ? hub_resolve(name, settings->random ? HUB_TEXT : HUB_ALL, settings->progress, settings->context)
            : hub_open(name, &store, settings->progress, settings->context);
    model = folder ? open_model(stage, folder, is_draft, store, NULL) : NULL;
    free(folder);
    return model;
}

bool stage_open(struct worker *stage, const struct stage_settings *settings, yoke_group *job)
{
    return prepare_device(stage, settings, job) &&
           (!settings->adapter || (stage->adapter = adapter_open(settings->adapter))) &&
           (stage->model = open_named(stage, settings->model, false));
}

struct model *stage_open_draft(const struct worker *stage)
{
    return open_named(stage, stage->settings->speculation.draft, true);
}

json_t *stage_stamp(const struct worker *stage)
{
    const struct store *store = stage->model ? stage->model->checkpoint.store : NULL;
    return json_integer(store ? (json_int_t)store_stamp(store) : 0);
}

json_t *stage_introduce(struct worker *stage)
{
    const struct model *model = stage->model;
    const struct store *store = model->checkpoint.store;
    if (store && !store->commit && !stage->glance && !model_glance(model, &stage->glance))
        return NULL;
    json_t *introduction = json_pack(
        "{s:O, s:O*, s:o*, s:I, s:I, s:b, s:o}", "config", model->config, "stamps", stage->stamps, "manifest",
        store ? store_describe(store) : NULL, "glance", (json_int_t)stage->glance, "fingerprint",
        (json_int_t)model_fingerprint(model), "predicts", model->guesser.input != NULL, "adapter",
        model_store(model, STORE_ADAPTER) ? adapter_describe(stage->adapter) : json_null());
    if (!introduction)
        error_set("out of memory");
    return introduction;
}

static bool is_same(const json_t *introduction, const char *key, uint64_t own)
{
    return json_integer_value(json_member(introduction, key)) == (json_int_t)own;
}

static bool check_folder(const struct worker *stage, const json_t *introduction)
{
    uint64_t glance;
    return model_glance(stage->model, &glance) &&
           (is_same(introduction, "glance", glance) ||
            failure(
                "the folder %s has another config or other weights there than on rank 0; move it away, and "
                "rank 0 streams its own",
                stage->settings->model));
}

/* Whether this rank's whole files are ones that the job has loaded from, if it has. */
static bool has_original_files(const struct store *store, const json_t *introduction)
{
    const json_t *stamps = json_member(introduction, "stamps");
    for (size_t i = 0; i < json_array_size(stamps); i++)
        if (json_integer_value(json_array_get(stamps, i)) == (json_int_t)store_stamp(store))
            return true;
    return !stamps;
}

/* A folder of the same name serves if it holds a whole model. */
static struct model *open_own_folder(const struct worker *stage, const json_t *introduction)
{
    const char *name = stage->settings->model;
    json_t *config = json_member(introduction, "stamps") ? json_member(introduction, "config") : NULL;
    struct model *model = folder_exists(name) ? open_model(stage, name, false, NULL, config) : NULL;
    if (!model || has_original_files(model->checkpoint.store, introduction))
        return model;
    model_close(model);
    return NULL;
}

/* An id means the commit that rank 0 found. */
static bool open_introduced(struct worker *stage, const json_t *introduction)
{
    const struct stage_settings *settings = stage->settings;
    const char *name = settings->model;
    json_t *manifest = json_member(introduction, "manifest"), *config = json_member(introduction, "config");
    if (!config || !manifest != settings->random)
        return failure("--random-weights must be given to all ranks or to none");
    if (!manifest)
        return (stage->model = open_model(stage, name, false, NULL, config));
    if (!json_member(manifest, "commit") && (stage->model = open_own_folder(stage, introduction)))
        return check_folder(stage, introduction);
    struct store *store = store_open(json_deep_copy(manifest), true);
    if (store && store->commit && !has_original_files(store, introduction)) {
        store_close(store);
        store = store_open(json_incref(manifest), false);
    }
    if (!store)
        return false;
    store->supplier = parcel_ask_leader;
    store->context = stage->job;
    return (stage->model = open_model(stage, name, false, store, config));
}

bool stage_join(struct worker *stage, const struct stage_settings *settings, yoke_group *job,
                const json_t *introduction)
{
    const json_t *adapter = json_member(introduction, "adapter");
    return prepare_device(stage, settings, job) &&
           (!adapter || (stage->adapter = adapter_join(adapter, parcel_ask_leader, job))) &&
           open_introduced(stage, introduction) &&
           (!json_is_true(json_member(introduction, "predicts")) || model_add_prediction(stage->model)) &&
           (is_same(introduction, "fingerprint", model_fingerprint(stage->model)) ||
            failure("%s is another model there than on rank 0, or has other formats", settings->model));
}

bool stage_fetch(struct worker *stage, bool pulling, struct haul *hauls)
{
    const struct supply_settings settings = {.job = stage->job,
                                             .model = stage->model,
                                             .portion = &stage->portion,
                                             .tp_size = stage->plan.width,
                                             .threads = stage->seating.threads,
                                             .pulling = pulling,
                                             .progress = stage->settings->progress,
                                             .context = stage->settings->context};
    return supply_run(&settings, hauls);
}

bool stage_await_answer(const struct worker *stage, int rank, struct buffer *message, double deadline)
{
    struct buffer reply = {0};
    struct weight_message request;
    bool ok;
    while ((ok = group_receive(stage->job, rank, message, deadline - clock_now())) &&
           message_kind(message) == MESSAGE_ASK_BYTES &&
           (ok = read_parcel(message, &request) &&
                 parcel_serve(model_store(stage->model, request.store), &request, &reply) &&
                 group_send(stage->job, rank, reply.data, reply.size)))
        continue;
    buffer_free(&reply);
    return ok;
}

bool stage_complete_files(const struct worker *stage, uint64_t *fetched)
{
    struct store *store = stage->model->checkpoint.store;
    *fetched = 0;
    if (!store || yoke_group_size(stage->job) > 1 || store->offline || store_is_whole(store) ||
        store_has_slices(store))
        return true;
    for (size_t i = 0; i < store->count; i++)
        *fetched += store->shards[i].whole ? 0 : store->shards[i].size;
    return hub_complete(store, stage->settings->progress, stage->settings->context);
}

bool stage_has_files(const struct worker *stage)
{
    for (size_t kind = 0; stage->model && kind < STORE_KINDS; kind++)
        if (model_store(stage->model, kind) && !store_is_whole(model_store(stage->model, kind)))
            return false;
    return true;
}

/* Shares out what is left beside the weights and scratch. Under `ulimit -v` the KV cache counts even while it
 * is untouched, and so do the threads' stacks. A server's cache grows until it is full, so without a limit it
 * leaves memory to other ranks and programs. */
static void share_memory(struct worker *stage, size_t taken)
{
    enum { LEAST_REQUEST_BYTES = 2 << 20, MOST_REQUEST_BYTES = 1 << 30 }; /* the overhead has the first */
    const struct stage_settings *settings = stage->settings;
    bool in_host = !device_facts(stage->device)->memory;
    size_t space = system_address_space(), mappable = (space - smaller(taken, space)) / 2;
    size_t left = smaller(stage->memory_limit - taken, in_host ? mappable : SIZE_MAX);
    size_t ranks = group_local_size(stage->job), share = stage->memory_limit / ranks;
    bool limited = settings->memory_limit && in_host;
    size_t requests =
        limited ? left / 3 : smaller(larger(in_host ? left / 4 : 0, system_memory() / 32), mappable / 3);
    requests =
        settings->serving && yoke_group_rank(stage->job) == 0 ? smaller(requests, MOST_REQUEST_BYTES) : 0;
    stage->request_bytes = larger(requests, LEAST_REQUEST_BYTES);
    if (settings->serving && !settings->memory_limit)
        stage->room.bytes = larger(smaller(share - smaller(taken, share), left), left / ranks / 4) / 4 * 3;
    else
        stage->room.bytes = left - (limited ? requests : 0);
}

bool stage_assign(struct worker *stage, const struct capacity *least)
{
    const struct subgraph *parts = stage->portion.parts;
    const size_t rank = yoke_group_rank(stage->job), *bounds = stage->plan.bounds + rank / stage->plan.width;
    struct footprint head, *layers = &stage->room.footprint;
    if (!plan_portion(&stage->plan, stage->model, rank, &stage->portion) ||
        !portion_footprint(&stage->portion, &device_facts(stage->device)->traits, least->rows, layers, &head))
        return false;
    stage->weight_bytes = parts_cost(parts, COUNT_OF(stage->portion.parts)).weight_bytes;

    size_t cache = cache_bytes(layers, least), other = layers->scratch + layers->padding + head.scratch +
                                                       head.padding + cache +
                                                       plan_overhead(&stage->plan, stage->model, rank);
    if (stage->weight_bytes + other > stage->memory_limit)
        return failure(
            "the model does not fit: %zu layers need %.3g GB of weights and %.3g GB beside them, but the "
            "memory limit is %.3g GB; add ranks, or use --quantize",
            bounds[1] - bounds[0], (double)stage->weight_bytes / 1e9, (double)other / 1e9,
            (double)stage->memory_limit / 1e9);
    share_memory(stage, stage->weight_bytes + other);
    stage->room.bytes += cache;
    return true;
}

static json_t *text_or_nothing(const char *text)
{
    return *text ? json_of_text(text) : NULL;
}

/* What the pulse and a report both tell. */
static json_t *holdings_of(const struct worker *stage)
{
    const struct device_facts *facts = device_facts(stage->device);
    return json_pack("{s:o, s:I, s:I, s:I, s:f, s:o*, s:o*}", "device", json_of_text(facts->name), "threads",
                     (json_int_t)stage->seating.threads, "weights", (json_int_t)stage->weight_bytes, "added",
                     (json_int_t)facts->added_bytes, "weight_error", facts->weight_error, "fallbacks",
                     text_or_nothing(facts->fallbacks), "remark", text_or_nothing(facts->remark));
}

static json_t *figures_of(const struct worker *stage)
{
    const size_t *bounds = stage->plan.bounds + yoke_group_rank(stage->job) / stage->plan.width;
    json_t *figures = room_to_json(&stage->room);
    json_object_update_new(figures, holdings_of(stage));
    json_object_update_new(figures,
                           json_pack("{s:I, s:I, s:I}", "first_layer", (json_int_t)bounds[0], "layers",
                                     (json_int_t)(bounds[1] - bounds[0]), "cache_limit",
                                     (json_int_t)cache_bytes(&stage->room.footprint, &stage->capacity)));
    return figures;
}

static struct runner_settings runner_settings_for(const struct worker *stage, enum part_kind kind)
{
    const struct model *draft = kind >= PART_GUESS_LAYERS ? stage->model->guesser.draft : NULL;
    bool alone = yoke_group_size(stage->job) == 1, shared = stage_sharers(stage, kind) > 1;
    struct runner_settings settings = {
        .program = {stage->capacity, .shares_tokens = shared},
        .pulse = stage->settings->pulse,
        /* A guess that is no number is only wrong, and so no rank's fault. */
        .reports_nonfinite = !alone && kind < PART_GUESS_LAYERS,
        .stall_seconds = alone ? STALL_TIMEOUTS * group_roster(stage->job)->timeout : 0,
    };
    if (is_head(kind)) {
        size_t vocabulary = (draft ? draft : stage->model)->decoder.vocabulary;
        settings.program =
            (struct program_settings){.capacity.rows = HEAD_ROWS,
                                      .vocabulary = yoke_group_rank(stage->job) == 0 ? vocabulary : 0,
                                      .gathers_logits = shared};
    }
    return settings;
}

bool stage_load(struct worker *stage, const struct capacity *capacity)
{
    const struct subgraph *parts = stage->portion.parts;
    struct vigil *vigil = yoke_group_size(stage->job) > 1 ? pulse_vigil(stage->settings->pulse) : NULL;
    stage->capacity = *capacity;
    if (vigil)
        vigil->engaged = true;
    bool ok = true;
    for (enum part_kind kind = 0; ok && kind < PARTS && parts[kind].output; kind++) {
        struct runner_settings settings = runner_settings_for(stage, kind);
        ok = (stage->runners[kind] = runner_create(stage->device, &parts[kind], &settings));
    }
    if (vigil)
        vigil->engaged = false;
    if ((stage->loaded = ok))
        pulse_publish(stage->settings->pulse, figures_of(stage));
    return ok;
}

static bool start_profile(struct worker *stage)
{
    const struct graph *graph = stage->portion.parts[PART_LAYERS].output->graph;
    if (!(stage->profile = profile_create(graph, stage->settings->profile_events)))
        return false;
    runner_observe(stage->runners[PART_LAYERS], stage->profile, ACTIVITY_LAYERS);
    if (stage->runners[PART_HEAD])
        runner_observe(stage->runners[PART_HEAD], stage->profile, ACTIVITY_HEAD);
    return true;
}

/* All ranks measure at once, so that those on one machine share its memory as they will at work. */
static bool start_meters(struct worker *stage)
{
    if (!yoke_group_barrier(stage->job))
        return false;
    stage->limits = device_measure(stage->device);
    return yoke_group_barrier(stage->job) &&
           (group_local_rank(stage->job) > 0 || (stage->energy = energy_open())) &&
           (!stage->settings->profile_events || start_profile(stage));
}

bool stage_start(struct worker *stage)
{
    if (stage->settings->metered && !start_meters(stage))
        return false;
    if (stage->plan.width == 1)
        return true;
    yoke_group_set_timeout(stage->job, INFINITY);
    stage->peers = yoke_group_split(stage->job, yoke_group_rank(stage->job) / (int)stage->plan.width, 0);
    for (enum part_kind kind = 0; kind < PARTS && stage->runners[kind]; kind++)
        runner_connect(stage->runners[kind], stage->peers);
    return stage->peers;
}

bool stage_submit_head(struct worker *stage, enum part_kind head, const float *states, const uint32_t *rows,
                       size_t count, bool downloads)
{
    const struct program *source = states ? NULL : runner_program(stage->runners[PART_LAYERS]);
    return runner_submit(stage->runners[head], &(struct submission){&(struct step){.rows = count}, states,
                                                                    source, rows, downloads});
}

static json_t *json_of_rates(double read_bytes, double quantized_products, double float_products)
{
    return json_pack("[f, f, f]", read_bytes, quantized_products, float_products);
}

static json_t *readings(const struct worker *stage)
{
    double clock = clock_now();
    struct effort sum = {0};
    for (enum part_kind kind = 0; kind < PARTS && stage->runners[kind]; kind++) {
        struct effort effort = runner_effort(stage->runners[kind]);
        sum.read_bytes += effort.read_bytes;
        sum.quantized_products += effort.quantized_products;
        sum.float_products += effort.float_products;
    }
    const struct roofline *limits = &stage->limits;
    return json_pack("{s:f, s:o, s:o, s:o*, s:o*}", "clock", clock, "limits",
                     json_of_rates(limits->read_bytes, limits->quantized_products, limits->float_products),
                     "effort", json_of_rates(sum.read_bytes, sum.quantized_products, sum.float_products),
                     "energy", stage->energy ? energy_read(stage->energy) : NULL, "profile",
                     stage->profile ? profile_take(stage->profile) : NULL);
}

json_t *stage_report(const struct worker *stage, const struct capacity *used)
{
    json_t *report = stage->settings->metered ? readings(stage) : json_new_object(),
           *links = json_new_array();
    for (int peer = 0; peer < yoke_group_size(stage->job); peer++) {
        json_t *link =
            json_of_text(yoke_group_link(stage->job, peer)); /* NULL if a device's name is no UTF-8 */
        json_array_append_new(links, link ? link : json_null());
    }
    size_t waits = runner_synchronisations(stage->runners[PART_LAYERS]) +
                   runner_synchronisations(stage->runners[PART_HEAD]);
    const struct device_facts *facts = device_facts(stage->device);
    json_t *figures = json_pack("{s:o, s:I, s:I, s:I, s:I, s:I}", "links", links, "cache",
                                (json_int_t)cache_bytes(&stage->room.footprint, used), "peak",
                                (json_int_t)system_peak_memory(), "synchronisations", (json_int_t)waits,
                                "total_synchronisations", (json_int_t)facts->synchronisations,
                                "expired_waits", (json_int_t)facts->expired_waits);
    if (json_object_update_new(report, figures) == 0 &&
        json_object_update_new(report, holdings_of(stage)) == 0)
        return report;
    json_decref(report);
    return NULL;
}

void stage_part(struct worker *stage)
{
    bool busy = false;
    /* Steps may still be queued, whose collectives the peers will never join. */
    if (stage->peers && (!device_poll(stage->device, &busy) || busy))
        group_abandon(stage->peers, "the job has ended");
    for (enum part_kind kind = 0; kind < PARTS; kind++) {
        runner_free(stage->runners[kind]);
        stage->runners[kind] = NULL;
    }
    yoke_group_leave(stage->peers);
    stage->job = stage->peers = NULL;
}

static void free_weights(struct worker *stage)
{
    device_free(stage->device);
    seating_free(&stage->seating);
    portion_free(&stage->portion);
    stage->device = NULL;
    stage->seating = (struct seating){0};
    stage->portion = (struct portion){0};
    stage->loaded = false;
}

bool stage_unload(struct worker *stage)
{
    free_weights(stage);
    return prepare_device(stage, stage->settings, stage->job);
}

void stage_close(struct worker *stage)
{
    stage_part(stage);
    profile_free(stage->profile);
    energy_close(stage->energy);
    free_weights(stage);
    model_close(stage->model);
    adapter_close(stage->adapter);
    json_decref(stage->stamps);
    *stage = (struct worker){0};
}
