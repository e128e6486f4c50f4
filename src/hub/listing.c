#include "hub/listing.h"

#include <dirent.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/json.h"
#include "base/memory.h"

enum { LARGEST_ANSWER = 64 << 20, MOST_PAGES = 1000, FORMAT_VERSION = 1 };

static bool read_recorded_commit(const struct repository *repository, char commit[SHA1_DIGITS + 1])
{
    const char *found = repository->revision;
    char path[PATH_MAX];
    struct buffer text = {0};
    if (!is_hash(found, SHA1_DIGITS) && repository_path(repository, path, "refs/%s", repository->revision) &&
        file_read_text(path, 256, &text)) {
        buffer_truncate(&text, strcspn(text.data, " \r\n"));
        found = text.data;
    }
    bool ok = is_hash(found, SHA1_DIGITS);
    if (ok)
        memcpy(commit, found, SHA1_DIGITS + 1);
    buffer_free(&text);
    return ok;
}

bool listing_record_commit(const struct repository *repository)
{
    char recorded[SHA1_DIGITS + 1], path[PATH_MAX];
    if (read_recorded_commit(repository, recorded) && strcmp(recorded, repository->commit) == 0)
        return true;
    return repository_path(repository, path, "refs/%s", repository->revision) && parent_create(path) &&
           file_write(path, repository->commit, SHA1_DIGITS);
}

bool listing_find(const struct repository *repository, const char *name, struct hub_file *file)
{
    json_t *entry = json_get(repository->listing, name);
    bool large = json_member(entry, "lfs_sha256");
    json_int_t size = json_integer_value(json_member(entry, "size"));
    *file = (struct hub_file){name, json_text(entry, large ? "lfs_sha256" : "blob_id"), size > 0 ? size : 0,
                              large};
    return entry;
}

static json_t *read_saved(const struct repository *repository)
{
    char path[PATH_MAX];
    json_t *saved =
        repository_path(repository, path, "trees/%s.json", repository->commit) ? json_read(path) : NULL;
    json_t *files = json_member(saved, "files");
    bool usable =
        json_integer_value(json_member(saved, "format_version")) == FORMAT_VERSION && json_is_object(files);
    files = usable ? json_incref(files) : NULL;
    json_decref(saved);
    return files;
}

/* Failing to save costs only a request next time. The hub masks a gated model's hashes until access
 * is granted, and such a listing must not outlive that. */
static void save(const struct repository *repository)
{
    const char *name;
    json_t *entry;
    json_object_foreach(repository->listing, name, entry)
    {
        struct hub_file file;
        listing_find(repository, name, &file);
        if (!is_hash(file.hash, file.large ? SHA256_DIGITS : SHA1_DIGITS))
            return;
    }
    json_t *saved = json_pack("{s:i, s:O}", "format_version", FORMAT_VERSION, "files", repository->listing);
    char path[PATH_MAX], *text = json_dumps(saved, JSON_INDENTED);
    if (text && repository_path(repository, path, "trees/%s.json", repository->commit) && parent_create(path))
        file_write(path, text, strlen(text));
    free(text);
    json_decref(saved);
}

/* Whoever raises the timeout for a slow hub still wants to hear soon that there is none. */
static double patience_with(const struct repository *repository)
{
    return fmin(repository->settings.answer_timeout, 5);
}

static bool receive_answer(void *context, uint64_t offset, const void *data, size_t size)
{
    if (offset + size > LARGEST_ANSWER)
        return failure("the hub's answer is larger than the limit of %d bytes", LARGEST_ANSWER);
    buffer_truncate(context, offset);
    return buffer_append(context, data, size);
}

/* Gets api/models/ID/`what`/`revision``query`. The request supplies the patience and keeps the reply. */
static json_t *ask(struct repository *repository, struct http_request *request, const char *what,
                   const char *revision, const char *query)
{
    struct buffer url = {0}, answer = {0};
    buffer_print(&url, "%s/api/models/%s/%s/", repository->settings.endpoint, repository->id, what);
    http_escape(&url, revision, "");
    bool ok = buffer_append_text(&url, query) && buffer_append(&answer, "", 0);
    request->url = url.data;
    request->timeout = repository->settings.answer_timeout;
    request->receive = receive_answer;
    request->context = &answer;
    ok = ok && repository_get(repository, request);
    json_t *value = ok ? json_parse(url.data, answer.data, answer.size) : NULL;
    request->url = request->context = NULL;
    buffer_free(&url);
    buffer_free(&answer);
    return value;
}

static bool ask_commit(struct repository *repository, double patience)
{
    struct http_request request = {.patience = patience};
    json_t *model = ask(repository, &request, "revision", repository->revision, "");
    const char *commit = json_text(model, "sha");
    bool ok = model && (is_hash(commit, SHA1_DIGITS) ||
                        failure("%s names no commit for %s", repository->settings.endpoint, repository->id));
    if (ok)
        memcpy(repository->commit, commit, SHA1_DIGITS);
    json_decref(model);
    return ok;
}

static bool add_page(const struct repository *repository, json_t *listing, const json_t *page)
{
    bool ok = json_is_array(page);
    for (size_t i = 0; ok && i < json_array_size(page); i++) {
        json_t *item = json_array_get(page, i), *large = json_member(item, "lfs");
        if (!json_text_is(item, "type", "file"))
            continue;
        json_t *entry =
            json_pack("{s:O, s:O, s:O*, s:O*, s:O*}", "size", json_member(item, "size"), "blob_id",
                      json_member(item, "oid"), "lfs_sha256", json_member(large, "oid"), "lfs_size",
                      json_member(large, "size"), "xet_hash", json_member(item, "xetHash"));
        ok = json_object_set_new(listing, json_text(item, "path"), entry) == 0;
    }
    return ok || failure("%s sent a malformed list of the files of %s", repository->settings.endpoint,
                         repository->id);
}

/* Takes only the query from a link to the next page: the token must stay with our endpoint, and
 * mirrors pass on the links of the hub itself. */
static char *next_query(char *link)
{
    for (char *start = link, *end; (start = strchr(start, '<')) && (end = strchr(start, '>'));
         start = end + 1) {
        char *relation = strstr(end, "rel=\"next\""), *following = strchr(end, '<');
        if (relation && (!following || relation < following)) {
            *end = '\0';
            return strchr(start, '?');
        }
    }
    return NULL;
}

static json_t *ask_listing(struct repository *repository)
{
    json_t *listing = json_new_object();
    struct http_request request = {.patience = 4 * patience_with(repository)};
    const char *query = "?recursive=true&expand=false";
    bool ok = true;
    for (int pages = 0; ok && query; pages++) {
        json_t *page = ask(repository, &request, "tree", repository->commit, query);
        ok =
            page && add_page(repository, listing, page) &&
            (pages < MOST_PAGES || failure("%s has more than %d pages of files", repository->id, MOST_PAGES));
        query = next_query(request.reply.link);
        json_decref(page);
    }
    if (!ok)
        json_decref(listing);
    return ok ? listing : NULL;
}

static bool list_whole(struct repository *repository, double patience)
{
    if (!is_hash(repository->revision, SHA1_DIGITS) && !ask_commit(repository, patience))
        return false;
    if (!(repository->listing = read_saved(repository)) && (repository->listing = ask_listing(repository)))
        save(repository);
    return repository->listing;
}

/* Adds a file to the listing from the headers that it is served with. The first one starts the listing,
 * and gives the commit. */
static bool ask_file(struct repository *repository, const char *revision, const char *name)
{
    char *url = repository_file_url(repository, revision, name);
    struct http_request request = {
        .url = url, .timeout = repository->settings.answer_timeout, .patience = patience_with(repository)};
    bool ok = url && repository_get(repository, &request);
    free(url);
    if (!ok)
        return false;
    char *hash = *request.origin.etag ? request.origin.etag : request.reply.etag;
    hash += strspn(hash, "W/\"");
    hash[strcspn(hash, "\"")] = '\0';
    const char *size = *request.origin.size ? request.origin.size : request.reply.length;
    bool large = is_hash(hash, SHA256_DIGITS);
    if (!is_hash(request.origin.commit, SHA1_DIGITS) || !(large || is_hash(hash, SHA1_DIGITS)) || !*size)
        return failure("%s gives no commit, hash or size for %s of %s", repository->settings.endpoint, name,
                       repository->id);
    if (!repository->listing) {
        memcpy(repository->commit, request.origin.commit, SHA1_DIGITS);
        repository->listing = json_new_object();
    }
    json_t *entry = json_pack("{s:I, s:s}", "size", (json_int_t)strtoll(size, NULL, 10),
                              large ? "lfs_sha256" : "blob_id", hash);
    return json_object_set_new(repository->listing, name, entry) == 0 || failure("out of memory");
}

bool listing_look_up(struct repository *repository, const char *name)
{
    return !repository->by_name || json_get(repository->listing, name) ||
           ask_file(repository, repository->commit, name) || repository->refusal == 404;
}

bool listing_from_hub(struct repository *repository, bool insist)
{
    /* With a snapshot to fall back on, nobody should wait for retries. */
    bool known = read_recorded_commit(repository, repository->commit);
    if (!list_whole(repository, known && !insist ? 0 : patience_with(repository))) {
        /* Some mirrors serve files only, or name a commit that they do not hold. */
        if (repository->refusal != 404 || !ask_file(repository, repository->revision, "config.json"))
            return false;
        repository->by_name = true;
    }
    /* A first download is recorded at once, so that it can be named as partial if it is cut short. */
    return known || listing_record_commit(repository);
}

static json_t *list_snapshot(const struct repository *repository)
{
    char path[PATH_MAX];
    DIR *folder =
        repository_path(repository, path, "snapshots/%s", repository->commit) ? opendir(path) : NULL;
    if (!folder)
        return NULL;
    json_t *listing = json_new_object();
    for (struct dirent *item; (item = readdir(folder));)
        json_object_set_new(listing, item->d_name, json_new_object());
    closedir(folder);
    return listing;
}

bool listing_from_cache(struct repository *repository)
{
    json_decref(repository->listing);
    repository->listing = NULL;
    if (read_recorded_commit(repository, repository->commit) &&
        !(repository->listing = read_saved(repository)))
        repository->listing = list_snapshot(repository);
    return repository->listing ||
           failure("%s is neither a folder nor in the cache %s", repository->id, repository->settings.cache);
}
