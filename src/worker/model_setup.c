#include "worker/model_setup.h"

#include <stdlib.h>

#include "base/json.h"
#include "base/random.h"
#include "base/system.h"
#include "fetch/weight_message.h"
#include "hub/gguf_files.h"
#include "models/draft_head.h"
#include "models/fingerprint.h"
#include "models/locate.h"
#include "models/mtp.h"
#include "worker/protocol.h"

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
    return worker_prepare_device(worker) &&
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
           open_introduced(worker, model_manifest) && worker_prepare_device(worker) &&
           join_speculator(worker, json_member(model_manifest, "speculator")) &&
           (is_same(model_manifest, "fingerprint", model_fingerprint(worker->model)) ||
            failure("%s is another model there than on rank 0, or has other formats", settings->model));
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
