/* Chooses the files that a model needs, and has them fetched or finds them cached. */
#include "hub/hub.h"

#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/statvfs.h>

#include "base/file.h"
#include "base/json.h"
#include "base/memory.h"
#include "hub/download.h"
#include "hub/gguf_files.h"
#include "hub/remote.h"

static const char *const text_files[] = {
    "config.json",
    "generation_config.json",
    "hf_quant_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tiktoken.model",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    HUB_MODULES_FILE,
};
/* A model with HUB_MODULES_FILE needs these. The patterns repeat the names, which some mirrors cannot list.
 */
#define MODULE_FILES                                                                                         \
    "sentence_bert_config.json", "config_sentence_transformers.json", "1_Pooling/config.json",               \
        "1_LogitScore/config.json", "[0-9]_*/config.json"
const char *const HUB_COMPANION_FILES[] = {"generation_config.json",
                                           "tokenizer*.json",
                                           "special_tokens_map.json",
                                           "added_tokens.json",
                                           "vocab.json",
                                           "vocab.txt",
                                           "merges.txt",
                                           "tekken.json",
                                           "*.model",
                                           "tokenizer.model.v*",
                                           "*.tiktoken",
                                           "*.jinja",
                                           "chat_template.json",
                                           "additional_chat_templates/*.jinja",
                                           "*processor_config.json",
                                           "tokenization_*.py",
                                           "configuration_*.py",
                                           "*processing_*.py",
                                           "*_processor.py",
                                           "tool_declaration_*.py",
                                           HUB_MODULES_FILE,
                                           MODULE_FILES,
                                           "LICENSE*",
                                           "NOTICE*",
                                           NULL};

static const char index_file[] = "model.safetensors.index.json", shard_files[] = "model*.safetensors";

/* A run over a set of files, kept as the keys of an object. */
struct file_selection {
    struct repository *repository;
    bool online;
    json_t *names;
    size_t sidecars; /* of GGUF files */
};

static bool select_name(struct file_selection *selection, const char *name)
{
    if (!name || !is_plain_path(name))
        return failure("%s names a file outside its own folder", selection->repository->id);
    return listing_look_up(selection->repository, name) &&
           (json_object_set_new(selection->names, name, json_null()) == 0 || failure("out of memory"));
}

static bool select_matches(struct file_selection *selection, const char *pattern)
{
    const char *name;
    json_t *entry;
    if (!strchr(pattern, '*') && !listing_look_up(selection->repository, pattern))
        return false;
    json_object_foreach(selection->repository->listing, name, entry)
    {
        if (fnmatch(pattern, name, FNM_PATHNAME) == 0 && !select_name(selection, name))
            return false;
    }
    return true;
}

static bool check_cached(const struct file_selection *selection)
{
    const char *name, *first = NULL;
    size_t missing = 0;
    json_t *unused;
    json_object_foreach(selection->names, name, unused)
    {
        struct hub_file file;
        listing_find(selection->repository, name, &file);
        if (!download_is_done(selection->repository, &file) && missing++ == 0)
            first = name;
    }
    char others[64] = "";
    if (missing > 1)
        snprintf(others, sizeof others, " and %zu more", missing - 1);
    return !first || failure("the copy of %s in %s is partial: it lacks %s%s", selection->repository->id,
                             selection->repository->settings.cache, first, others);
}

/* Refuses before the first byte what could only fail hours later. */
static bool check_obtainable(const struct file_selection *selection)
{
    const struct repository *repository = selection->repository;
    /* The disk is measured first: while other ranks fetch, what is needed can then only look smaller. */
    struct statvfs disk;
    bool measured = statvfs(repository->settings.cache, &disk) == 0 && disk.f_blocks > 0;
    double needed = 0, room = measured ? (double)disk.f_bavail * (double)disk.f_frsize : 0;
    const char *name;
    json_t *unused;
    json_object_foreach(selection->names, name, unused)
    {
        struct hub_file file;
        if (!listing_find(repository, name, &file))
            return failure("%s has no %s", repository->id, name);
        needed += (double)download_remainder(repository, &file);
    }
    if (measured && needed > room)
        return failure("%s needs %.2f GB more, but the disk of %s has %.2f GB free; make room, or set "
                       "HF_HUB_CACHE to another disk",
                       repository->id, needed / 1e9, repository->settings.cache, room / 1e9);
    return true;
}

/* Makes sure that the snapshot has the selected files, and empties the selection. */
static bool obtain(struct file_selection *selection)
{
    bool ok = selection->online ? check_obtainable(selection) : check_cached(selection);
    const char *name;
    json_t *unused;
    json_object_foreach(selection->names, name, unused)
    {
        struct hub_file file;
        listing_find(selection->repository, name, &file);
        ok = ok && download(selection->repository, &file);
    }
    json_clear(selection->names);
    return ok;
}

static bool select_shards(struct file_selection *selection, const char *snapshot)
{
    json_t *index = json_read_object(snapshot, index_file, true);
    json_t *shards = json_member(index, "weight_map");
    bool ok =
        index && (json_object_size(shards) > 0 || failure("%s/%s has no weight_map", snapshot, index_file));
    for (json_entry *entry = json_first(shards); entry; entry = json_next(entry)) {
        const char *name = json_string_value(json_value(entry));
        ok = ok && (json_get(selection->names, name) || select_name(selection, name));
    }
    json_decref(index);
    return ok;
}

/* Converters leave an index that names the shards of the original beside shards of their own. */
static bool replace_stale_shards(struct file_selection *selection)
{
    json_t *listing = selection->repository->listing;
    bool lacking = false, unnamed = false;
    for (json_entry *entry = json_first(selection->names); entry; entry = json_next(entry))
        lacking = lacking || !json_get(listing, json_key(entry));
    for (json_entry *entry = json_first(listing); entry; entry = json_next(entry))
        unnamed = unnamed || (fnmatch(shard_files, json_key(entry), FNM_PATHNAME) == 0 &&
                              !json_get(selection->names, json_key(entry)));
    if (!lacking || !unnamed)
        return true;
    json_clear(selection->names);
    return select_matches(selection, shard_files);
}

/* One set of weights, the one that the loader prefers. Many models also come as `consolidated`, ONNX or
 * pickled files, and converters leave an outdated index beside a single file. */
static bool select_weights(struct file_selection *selection, const char *snapshot)
{
    const struct repository *repository = selection->repository;
    static const char *const choices[] = {"model.safetensors", index_file, shard_files};
    size_t before = json_object_size(selection->names);
    for (size_t i = 0; i < COUNT_OF(choices); i++) {
        if (!select_matches(selection, choices[i]))
            return false;
        if (json_object_size(selection->names) > before)
            return (choices[i] != index_file || (obtain(selection) && select_shards(selection, snapshot) &&
                                                 replace_stale_shards(selection))) &&
                   select_matches(selection, HUB_MTP_FILE) && select_matches(selection, HUB_VISION_FILE);
    }
    if (selection->online)
        return failure("%s has neither model.safetensors nor %s; yoke does not read ONNX or pickled weights",
                       repository->id, index_file);
    return failure("the copy of %s in %s is partial: it lacks model.safetensors or %s", repository->id,
                   repository->settings.cache, index_file);
}

static json_t *describe_file(const struct repository *repository, const char *snapshot, const char *name)
{
    struct hub_file file;
    if (!listing_find(repository, name, &file) && !download_is_done(repository, &file)) {
        error_set("%s has no %s", repository->id, name);
        return NULL;
    }
    if (download_is_done(repository, &file) && !file.large)
        return store_describe_file(snapshot, name);
    if (!download_check_hash(repository, &file))
        return NULL;
    return json_pack("{s:s, s:s, s:I}", "name", name, "key", file.hash, "size", (json_int_t)file.size);
}

/* The manifest of the selected files. */
static json_t *describe(const struct file_selection *selection, const char *snapshot)
{
    const struct repository *repository = selection->repository;
    json_t *files = json_new_array(), *unused;
    json_t *manifest =
        json_pack("{s:s, s:o, s:s, s:o}", "name", repository->id, "revision",
                  json_of_text(repository->revision), "commit", repository->commit, "files", files);
    bool ok = manifest || failure("out of memory");
    const char *name;
    json_object_foreach(selection->names, name, unused)
    {
        ok = ok && json_array_append_new(files, describe_file(repository, snapshot, name)) == 0;
    }
    if (!ok)
        json_decref(manifest);
    return ok ? manifest : NULL;
}

/* What is wanted of a model, and what came of it. */
struct resolution {
    enum hub_files files;
    bool gives_store;
    struct store *store;
    char snapshot[PATH_MAX];
};

static bool is_mistral_format(const struct repository *repository)
{
    struct hub_file file;
    return !listing_find(repository, "config.json", &file) && listing_find(repository, MISTRAL_CONFIG, &file);
}

/* Safetensors files come first, unless a variant was asked for. */
static bool is_gguf(const struct repository *repository)
{
    bool has_safetensors = false;
    for (json_entry *entry = json_first(repository->listing); entry; entry = json_next(entry))
        has_safetensors |= fnmatch(shard_files, json_key(entry), FNM_PATHNAME) == 0;
    return repository->variant || (!has_safetensors && gguf_any_model(repository->listing));
}

static bool select_gguf(struct file_selection *selection)
{
    struct repository *repository = selection->repository;
    json_t *chosen = json_new_object();
    bool ok = (!repository->variant || !is_plain_path(repository->variant) ||
               listing_look_up(repository, repository->variant)) &&
              gguf_choose(repository->listing, repository->variant, repository->id, chosen);
    for (json_entry *entry = json_first(chosen); ok && entry; entry = json_next(entry))
        ok = select_name(selection, json_key(entry));
    selection->sidecars = gguf_count_sidecars(chosen);
    json_decref(chosen);
    return ok;
}

/* The weights are not fetched, but become the store. Obtaining a whole one links files of an earlier commit.
 */
static bool open_store(struct file_selection *selection, struct resolution *resolution)
{
    json_t *manifest =
        selection->online || check_cached(selection) ? describe(selection, resolution->snapshot) : NULL;
    if (manifest && is_gguf(selection->repository))
        json_object_update_new(manifest, json_pack("{s:s, s:s*, s:I}", "container", "gguf", "variant",
                                                   selection->repository->variant, "sidecars",
                                                   (json_int_t)selection->sidecars));
    return (resolution->store = store_open(manifest, true)) &&
           (!store_is_whole(resolution->store) || obtain(selection));
}

/* Even its text is in the files of its weights, so a store is needed to read that without fetching those. */
static bool complete_gguf(struct repository *repository, struct resolution *resolution, bool online)
{
    struct file_selection selection = {repository, online, .names = json_new_object()};
    bool fetches = !resolution->gives_store || resolution->files == HUB_DRAFT;
    bool ok = (resolution->files != HUB_COPY ||
               failure("%s has GGUF files, which yoke runs but does not convert", repository->id)) &&
              repository_path(repository, resolution->snapshot, "snapshots/%s", repository->commit) &&
              (!fetches || (select_gguf(&selection) && obtain(&selection))) &&
              (!resolution->gives_store || (select_gguf(&selection) && open_store(&selection, resolution)));
    json_decref(selection.names);
    return ok;
}

static bool complete_snapshot(struct repository *repository, struct resolution *resolution, bool online)
{
    if (is_gguf(repository))
        return complete_gguf(repository, resolution, online);
    struct file_selection selection = {repository, online, .names = json_new_object()};
    char *snapshot = resolution->snapshot;
    bool native = resolution->files == HUB_DRAFT && is_mistral_format(repository);
    bool ok = repository_path(repository, snapshot, "snapshots/%s", repository->commit) &&
              select_name(&selection, native ? MISTRAL_CONFIG : "config.json");
    for (size_t i = 0; i < COUNT_OF(text_files); i++)
        ok = ok && select_matches(&selection, text_files[i]);
    static const char *const module_files[] = {MODULE_FILES};
    for (size_t i = 0; json_get(selection.names, HUB_MODULES_FILE) && i < COUNT_OF(module_files); i++)
        ok = ok && select_matches(&selection, module_files[i]);
    /* A copy without these still runs text. */
    ok = ok && (!online || (select_matches(&selection, HUB_PROCESSOR_FILE) &&
                            select_matches(&selection, HUB_IMAGE_PROCESSOR_FILE)));
    for (size_t i = 0; online && resolution->files == HUB_COPY && HUB_COMPANION_FILES[i]; i++)
        ok = ok && select_matches(&selection, HUB_COMPANION_FILES[i]);
    if (resolution->gives_store && resolution->files == HUB_ALL)
        ok = ok && obtain(&selection) && select_weights(&selection, snapshot) &&
             open_store(&selection, resolution);
    else
        ok = ok &&
             (native ? select_name(&selection, MISTRAL_WEIGHTS)
                     : resolution->files == HUB_TEXT || select_weights(&selection, snapshot)) &&
             obtain(&selection);
    json_decref(selection.names);
    return ok;
}

/* Without the hub or a whole copy, the slices of an earlier run may do. Failing leaves the error as it is. */
static bool recall_slices(struct repository *repository, struct resolution *resolution)
{
    char cause[ERROR_CAPACITY];
    error_copy(cause);
    struct store *store = store_open(
        store_recall(repository->settings.slices, repository->id, repository->revision, repository->variant),
        true);
    if (store && store->commit &&
        repository_path(repository, resolution->snapshot, "snapshots/%s", store->commit) &&
        (store->is_gguf || (resolution->files == HUB_ALL && folder_exists(resolution->snapshot)))) {
        store->offline = true;
        resolution->store = store;
        return true;
    }
    store_close(store);
    return failure("%s", cause);
}

static bool resolve_online(struct repository *repository, struct resolution *resolution)
{
    if (!complete_snapshot(repository, resolution, true))
        return false;
    /* A revision moves to a new commit only once that is whole, so that the old one works offline
     * until then. A cache that is read-only keeps the old one. */
    if (resolution->store ? store_is_whole(resolution->store) : resolution->files != HUB_TEXT)
        listing_record_commit(repository);
    return true;
}

static bool resolve(struct repository *repository, struct resolution *resolution)
{
    if (!repository->settings.offline && listing_from_hub(repository, false))
        return resolve_online(repository, resolution);
    char cause[ERROR_CAPACITY];
    snprintf(cause, sizeof cause, "%s",
             repository->settings.offline ? "HF_HUB_OFFLINE forbids downloads" : error_message());
    bool cached = listing_from_cache(repository);
    if ((cached && complete_snapshot(repository, resolution, false)) ||
        (resolution->gives_store && recall_slices(repository, resolution)))
        return true;
    if (cached && repository->rate_limited) { /* the partial copy is no reason not to wait */
        json_decref(repository->listing);
        repository->listing = NULL;
        return listing_from_hub(repository, true) && resolve_online(repository, resolution);
    }
    if (!cached && repository->refusal)
        return failure("%s", cause);
    return failure("%s, and %s", error_message(), cause);
}

static char *find_folder(const char *model, struct resolution *resolution, hub_progress *progress,
                         void *context)
{
    if (!gguf_find_local(model, &resolution->store))
        return NULL;
    if (resolution->store && resolution->files == HUB_COPY) {
        error_set("%s is in GGUF, which yoke runs but does not convert", model);
        return NULL;
    }
    if (resolution->store)
        return folder_of(resolution->store->name);
    if (folder_exists(model))
        return format_text("%s", model);
    struct repository repository;
    bool ok = repository_open(&repository, model);
    repository.progress = progress;
    repository.context = context;
    ok = ok && resolve(&repository, resolution);
    repository_close(&repository);
    return ok ? format_text("%s", resolution->snapshot) : NULL;
}

char *hub_resolve(const char *model, enum hub_files files, hub_progress *progress, void *context)
{
    struct resolution resolution = {.files = files};
    char *folder = find_folder(model, &resolution, progress, context);
    store_close(resolution.store);
    return folder;
}

char *hub_open(const char *model, enum hub_files files, struct store **store, hub_progress *progress,
               void *context)
{
    struct resolution resolution = {files, .gives_store = true};
    char *folder = find_folder(model, &resolution, progress, context);
    if (!folder)
        store_close(resolution.store);
    if ((*store = folder ? resolution.store : NULL) && (*store)->commit)
        (*store)->supplier = remote_provide;
    return folder;
}

static bool select_shard(struct file_selection *selection, const struct shard *shard)
{
    json_t *entry = json_pack("{s:I, s:s}", "size", (json_int_t)shard->size,
                              is_hash(shard->key, SHA256_DIGITS) ? "lfs_sha256" : "blob_id", shard->key);
    return (json_object_set_new(selection->repository->listing, shard->name, entry) == 0 ||
            failure("out of memory")) &&
           select_name(selection, shard->name);
}

bool hub_complete(struct store *store, hub_progress *progress, void *context)
{
    struct repository repository;
    struct file_selection selection = {&repository, true, .names = json_new_object()};
    bool ok = repository_open(&repository, store->name);
    repository.revision = store->revision;
    memcpy(repository.commit, store->commit, SHA1_DIGITS);
    repository.listing = json_new_object();
    repository.progress = progress;
    repository.context = context;
    for (size_t i = 0; ok && i < store->count; i++)
        ok = select_shard(&selection, &store->shards[i]);
    ok = ok && obtain(&selection);
    for (size_t i = 0; ok && i < store->count; i++)
        ok = store->shards[i].whole || shard_pin(&store->shards[i], true);
    if (ok)
        listing_record_commit(&repository);
    json_decref(selection.names);
    repository_close(&repository);
    return ok;
}
