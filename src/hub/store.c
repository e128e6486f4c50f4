#include "hub/store.h"

#include <dirent.h>
#include <inttypes.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>

#include "base/file.h"
#include "base/folder.h"
#include "base/json.h"
#include "base/random.h"
#include "base/system.h"
#include "hub/repository.h"

char *store_place(const char *root, const char *name)
{
    char readable[65];
    size_t length = strlen(name), kept = smaller(length, sizeof readable - 1);
    for (size_t i = 0; i <= kept; i++) {
        char letter = name[length - kept + i];
        bool plain = (letter >= 'a' && letter <= 'z') || (letter >= 'A' && letter <= 'Z') ||
                     (letter >= '0' && letter <= '9') || letter == '.' || !letter;
        readable[i] = (char)(plain ? letter : '-');
    }
    return format_text("%s/%016" PRIx64 "-%s", root, hash_bytes(0, name, length), readable);
}

/* Takes `text`, which may be NULL after a failure. */
static const char *adopt_text(struct store *store, char *text)
{
    const char *copy = text ? arena_copy(&store->arena, text, strlen(text)) : NULL;
    free(text);
    return copy;
}

static bool read_manifest(struct store *store)
{
    const json_t *files = json_member(store->manifest, "files");
    store->name = json_text(store->manifest, "name");
    store->revision = json_text(store->manifest, "revision");
    store->commit = json_text(store->manifest, "commit");
    store->is_gguf = json_text_is(store->manifest, "container", "gguf");
    store->sidecars = (size_t)json_integer_value(json_member(store->manifest, "sidecars"));
    size_t count = json_array_size(files);
    bool ok = store->name && count > store->sidecars && count <= MOST_SHARDS &&
              (!store->commit ||
               (is_hash(store->commit, SHA1_DIGITS) && store->revision && is_plain_path(store->revision)));
    if (ok && !(store->shards = arena_allocate(&store->arena, count, sizeof *store->shards)))
        return false;
    for (; ok && store->count < count; store->count++) {
        json_t *file = json_array_get(files, store->count);
        json_int_t size = json_integer_value(json_member(file, "size"));
        struct shard *shard = &store->shards[store->count];
        *shard = (struct shard){.name = json_text(file, "name"),
                                .key = json_text(file, "key"),
                                .number = store->count,
                                .size = size,
                                .streamed = json_is_true(json_member(file, "whole"))};
        json_object_del(file, "whole"); /* so that ranks with one store record the same */
        ok = shard->name && size >= 0 && (!store->commit || is_plain_path(shard->name)) &&
             (is_hash(shard->key, SHA256_DIGITS) || is_hash(shard->key, SHA1_DIGITS));
    }
    return ok || failure("the list of the weight files of %s is malformed, or longer than %d",
                         store->name ? store->name : "the model", MOST_SHARDS);
}

static struct store *store_create(json_t *manifest)
{
    struct store *store = manifest ? allocate(1, sizeof *store) : NULL;
    if (!store) {
        json_decref(manifest);
        return NULL;
    }
    store->manifest = manifest;
    if (read_manifest(store))
        return store;
    store_close(store);
    return NULL;
}

struct key {
    char text[SHA256_DIGITS + 1];
};

/* Stores of the first release have keys without the file's stamp. */
static struct key key_of(const char *name, const struct stat *status, bool stamped)
{
    struct timespec modified = system_modified_time(status);
    uint64_t info[] = {hash_bytes(0, name, strlen(name)),
                       status->st_ino,
                       status->st_size,
                       modified.tv_sec,
                       modified.tv_nsec,
                       file_stamp(status)};
    uint8_t digest[SHA256_DIGITS / 2];
    struct key key;
    crypto_hash_sha256(digest, (const uint8_t *)info, sizeof info - (stamped ? 0 : sizeof *info));
    sodium_bin2hex(key.text, sizeof key.text, digest, sizeof digest);
    return key;
}

static double seconds_since(struct timespec then)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return (double)(now.tv_sec - then.tv_sec) + (double)(now.tv_nsec - then.tv_nsec) / 1e9;
}

json_t *store_describe_file(const char *folder, const char *name)
{
    char *path = format_text("%s/%s", folder, name);
    struct stat status;
    bool ok = path && (stat(path, &status) == 0 || system_failure("cannot open %s", path));
    free(path);
    if (!ok)
        return NULL;
    json_t *file = json_pack("{s:s, s:s, s:I}", "name", name, "key", key_of(name, &status, true).text, "size",
                             (json_int_t)status.st_size);
    if (!file)
        error_set("out of memory");
    return file;
}

struct store *store_of_folder(const char *folder, json_t *names)
{
    char *full = realpath(folder, NULL);
    json_t *files = json_new_array(), *unused;
    json_t *manifest = json_pack("{s:o, s:o}", "name", json_of_text(full ? full : folder), "files", files);
    free(full);
    bool ok = manifest || failure("out of memory");
    const char *name;
    json_object_foreach(names, name, unused)
    {
        ok = ok && json_array_append_new(files, store_describe_file(folder, name)) == 0;
    }
    struct store *store = ok ? store_create(json_incref(manifest)) : NULL;
    json_decref(manifest);
    for (size_t i = 0; store && ok && i < store->count; i++) {
        struct shard *shard = &store->shards[i];
        ok = (shard->path = adopt_text(store, format_text("%s/%s", folder, shard->name))) &&
             shard_pin(shard, true) &&
             (strcmp(shard->key, key_of(shard->name, &shard->file.status, true).text) == 0 ||
              failure("%s is being written", shard->path));
    }
    if (!ok)
        store_close(store);
    return ok ? store : NULL;
}

/* Several models may share the folder, and each has slices of its own. */
struct store *store_of_gguf(const char *folder, json_t *names, size_t sidecars)
{
    struct store *store = store_of_folder(folder, names);
    if (!store)
        return NULL;
    json_t *name = json_pack("s++", store->name, "/", store->shards->name);
    if (json_object_update_new(store->manifest, json_pack("{s:o, s:s, s:I}", "name", name, "container",
                                                          "gguf", "sidecars", (json_int_t)sidecars)) != 0) {
        store_close(store);
        error_set("out of memory");
        return NULL;
    }
    store->name = json_text(store->manifest, "name");
    store->is_gguf = true;
    store->sidecars = sidecars;
    return store;
}

static bool find_in_cache(struct store *store, struct shard *shard, const struct repository *repository,
                          bool uses_whole)
{
    char paths[2][PATH_MAX];
    if (!repository_path(repository, paths[0], "snapshots/%s/%s", store->commit, shard->name) ||
        !repository_path(repository, paths[1], "blobs/%s", shard->key))
        return false;
    const char *found = NULL;
    for (size_t i = 0; uses_whole && !found && i < COUNT_OF(paths); i++) {
        struct stat status;
        if (stat(paths[i], &status) == 0 && S_ISREG(status.st_mode) &&
            (uint64_t)status.st_size == shard->size)
            found = paths[i];
    }
    shard->path = adopt_text(store, format_text("%s", found ? found : paths[0]));
    return shard->path && (!found || shard_pin(shard, true));
}

static bool is_younger(void *seconds, const char *path, const char *name)
{
    (void)name;
    struct stat status;
    return stat(path, &status) == 0 && seconds_since(system_modified_time(&status)) < *(double *)seconds;
}

/* Slices under a file's unstamped key move to its own, if all were written after it last changed. Ages need
 * no agreement between the hosts' clocks. */
static bool migrate_slices(const struct store *store, const struct shard *shard)
{
    json_t *file = json_array_get(json_member(store->manifest, "files"), shard->number);
    const char *key = json_text(file, "unstamped_key");
    if (!is_hash(key, SHA256_DIGITS))
        return true;
    char *former = format_text("%s/%s", store->folder, key);
    double age = json_number_value(json_member(file, "age"));
    if (former && folder_visit(former, "*.pack", is_younger, &age))
        rename(former, shard->folder);
    json_object_del(file, "unstamped_key");
    json_object_del(file, "age");
    bool ok = former;
    free(former);
    return ok;
}

/* A folder has no revisions, so what its files once were is of no more use. */
static void remove_outdated(const struct store *store)
{
    DIR *folder = opendir(store->folder);
    for (struct dirent *item; folder && (item = readdir(folder));) {
        bool outdated = is_hash(item->d_name, SHA256_DIGITS);
        for (size_t i = 0; outdated && i < store->count; i++)
            outdated = strcmp(item->d_name, store->shards[i].key) != 0;
        char *path = outdated ? format_text("%s/%s", store->folder, item->d_name) : NULL;
        if (path)
            tree_remove(path);
        free(path);
    }
    if (folder)
        closedir(folder);
}

static bool find_shards(struct store *store, const struct repository *repository, bool uses_whole)
{
    store->offline = repository->settings.offline;
    for (struct shard *shard = store->shards; shard < store->shards + store->count; shard++) {
        if (store->commit
                ? !find_in_cache(store, shard, repository, uses_whole)
                : !(shard->path = adopt_text(store, format_text("%s/%s", store->name, shard->name))))
            return false;
        if (shard->whole)
            continue;
        if (!store->folder &&
            !(store->folder = adopt_text(store, store_place(repository->settings.slices, store->name))))
            return false;
        if (!(shard->folder = adopt_text(store, format_text("%s/%s", store->folder, shard->key))) ||
            !migrate_slices(store, shard) || !shard_scan(shard))
            return false;
    }
    if (store->folder && !store->commit)
        remove_outdated(store);
    return store_record(store, false);
}

struct store *store_open(json_t *manifest, bool uses_whole)
{
    struct store *store = store_create(manifest);
    struct repository repository = {0};
    bool ok = store &&
              (store->commit ? repository_open(&repository, store->name)
                             : hub_settings_read(&repository.settings)) &&
              find_shards(store, &repository, uses_whole);
    repository_close(&repository);
    if (!ok)
        store_close(store);
    return ok ? store : NULL;
}

void store_close(struct store *store)
{
    if (!store)
        return;
    for (size_t i = 0; i < store->count; i++)
        shard_free(&store->shards[i]);
    json_decref(store->manifest);
    arena_free(&store->arena);
    free(store);
}

json_t *store_describe(const struct store *store)
{
    json_t *manifest = json_deep_copy(store->manifest);
    for (const struct shard *shard = store->shards; shard < store->shards + store->count; shard++) {
        const struct stat *status = &shard->file.status;
        json_t *file = json_array_get(json_member(manifest, "files"), shard->number);
        json_object_set_new(file, "whole", json_boolean(shard->whole));
        if (store->commit)
            continue;
        json_object_set_new(file, "unstamped_key", json_of_text(key_of(shard->name, status, false).text));
        json_object_set_new(file, "age", json_real(seconds_since(system_changed_time(status))));
    }
    return manifest;
}

static char *manifest_path(const char *folder, const char *revision, const char *variant)
{
    uint64_t hash = revision ? hash_bytes(0, revision, strlen(revision)) : 0;
    return format_text("%s/%016" PRIx64 ".json", folder,
                       variant ? hash_bytes(hash, variant, strlen(variant)) : hash);
}

bool store_record(const struct store *store, bool replace)
{
    if (!store->folder)
        return true;
    char *path = manifest_path(store->folder, store->revision, json_text(store->manifest, "variant"));
    json_t *saved = path && file_exists(path) ? json_read(path) : NULL;
    bool current = saved && (!replace || json_equal(saved, store->manifest));
    bool ok = current || (path && folder_create(store->folder) &&
                          json_write(store->folder, strrchr(path, '/') + 1, store->manifest));
    json_decref(saved);
    free(path);
    return ok || failure("%s; make room, or set YOKE_CACHE to another disk", error_message());
}

json_t *store_recall(const char *root, const char *name, const char *revision, const char *variant)
{
    char *folder = store_place(root, name), *path = folder ? manifest_path(folder, revision, variant) : NULL;
    json_t *manifest = path ? json_read(path) : NULL;
    free(folder);
    free(path);
    return manifest;
}

bool store_is_whole(const struct store *store)
{
    for (size_t i = 0; i < store->count; i++)
        if (!store->shards[i].whole)
            return false;
    return true;
}

uint64_t store_stamp(const struct store *store)
{
    uint64_t stamp = 0;
    for (size_t i = 0; i < store->count; i++)
        stamp += store->shards[i].whole ? file_stamp(&store->shards[i].file.status) : 0;
    return stamp;
}

bool store_has_slices(const struct store *store)
{
    uint64_t held = 0, size = 0;
    for (const struct shard *shard = store->shards; shard < store->shards + store->count; shard++) {
        held += regions_size(shard->held.items, shard->held.count);
        size += shard->whole ? 0 : shard->size;
    }
    return held > size / 16;
}

bool store_scan(struct store *store)
{
    for (size_t i = 0; i < store->count; i++)
        if (!store->shards[i].whole && !shard_scan(&store->shards[i]))
            return false;
    return true;
}

bool store_check(const struct store *store, const struct byte_region *regions, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (regions[i].shard >= store->count ||
            !region_fits(&regions[i], store->shards[regions[i].shard].size))
            return failure("a rank names bytes that %s does not have", store->name);
    return true;
}

bool store_find_missing(struct store *store, const struct byte_regions *wanted, struct byte_regions *missing)
{
    for (struct shard *shard = store->shards; shard < store->shards + store->count; shard++)
        for (size_t i = 0; i < shard->pack_count; i++)
            shard->packs[i].wanted = false;
    for (size_t i = 0; i < wanted->count; i++)
        if (!shard_find_missing(&store->shards[wanted->items[i].shard], &wanted->items[i], missing))
            return false;
    return true;
}

bool store_obtain(struct store *store, const struct byte_regions *wanted)
{
    struct byte_regions missing = {0};
    bool ok = store_find_missing(store, wanted, &missing);
    if (ok && missing.count) { /* ranks that share the store may have added them */
        missing.count = 0;
        ok = store_scan(store) && store_find_missing(store, wanted, &missing);
    }
    ok = ok && regions_tidy(&missing) &&
         (missing.count == 0 || store->supplier(store->context, store, &missing));
    free(missing.items);
    return ok;
}

void store_forget_headers(struct store *store)
{
    for (size_t i = 0; i < store->count; i++)
        shard_forget_header(&store->shards[i]);
}

struct store *store_join(json_t *manifest, store_supplier *supplier, void *context)
{
    const json_t *files = json_member(manifest, "files");
    json_t *names = json_new_object();
    for (size_t i = 0; i < json_array_size(files) && json_text(json_array_get(files, i), "name"); i++)
        json_object_set_new(names, json_text(json_array_get(files, i), "name"), json_true());
    struct store *store =
        json_text(manifest, "name") ? store_of_folder(json_text(manifest, "name"), names) : NULL;
    json_decref(names);
    bool same = store && store->count == json_array_size(files);
    for (size_t i = 0; same && i < store->count; i++)
        same = json_text_is(json_array_get(files, i), "key", store->shards[i].key);
    if (same)
        return store;
    store_close(store);
    if ((store = store_open(json_incref(manifest), false))) {
        store->supplier = supplier;
        store->context = context;
    }
    return store;
}
