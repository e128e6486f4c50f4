#include "hub/inventory.h"

#include <dirent.h>
#include <errno.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/json.h"
#include "hub/repository.h"
#include "hub/store.h"

typedef bool entry_visitor(void *context, const char *path, const char *name);

/* Ranks that share a cache work on it at once, so anything may have vanished. */
static bool visit_entries(const char *path, const char *pattern, entry_visitor *visit, void *context)
{
    DIR *folder = opendir(path);
    if (!folder)
        return errno == ENOENT || errno == ENOTDIR || system_failure("cannot open the folder %s", path);
    bool ok = true;
    for (struct dirent *item; ok && (item = readdir(folder));) {
        const char *name = item->d_name;
        if (strcmp(name, ".") == 0 || strcmp(name, "..") == 0 || fnmatch(pattern, name, 0) != 0)
            continue;
        char *inner = format_text("%s/%s", path, name);
        ok = inner && visit(context, inner, name);
        free(inner);
    }
    closedir(folder);
    return ok;
}

static bool remove_entry(void *context, const char *path, const char *name)
{
    (void)name;
    struct stat status;
    bool folder = lstat(path, &status) == 0 && S_ISDIR(status.st_mode);
    return (!folder || visit_entries(path, "*", remove_entry, context)) &&
           ((folder ? rmdir : unlink)(path) == 0 || errno == ENOENT ||
            system_failure("cannot delete %s", path));
}

bool tree_remove(const char *path)
{
    return remove_entry(NULL, path, NULL);
}

static bool add_size(void *total, const char *path, const char *name)
{
    (void)name;
    struct stat status;
    if (lstat(path, &status) != 0)
        return true;
    *(json_int_t *)total += S_ISREG(status.st_mode) ? status.st_size : 0;
    return !S_ISDIR(status.st_mode) || visit_entries(path, "*", add_size, total);
}

static bool list_model(json_t *list, const char *name, const char *path, const char *key)
{
    json_int_t bytes = 0;
    if (!json_object_get(list, name))
        json_object_set_new(list, name, json_pack("{s:i, s:i}", "slice_bytes", 0, "whole_bytes", 0));
    return visit_entries(path, "*", add_size, &bytes) &&
           (json_object_set_new(json_object_get(list, name), key, json_integer(bytes)) == 0 ||
            failure("cannot list %s", path));
}

static bool keep_manifest(void *context, const char *path, const char *name)
{
    (void)name;
    json_t **manifest = context;
    *manifest = *manifest ? *manifest : json_read(path);
    return true;
}

static bool list_slices(void *list, const char *path, const char *name)
{
    (void)name;
    json_t *manifest = NULL;
    bool ok = visit_entries(path, "*.json", keep_manifest, &manifest);
    const char *model = json_text(manifest, "name");
    ok = ok && (!model || list_model(list, model, path, "slice_bytes"));
    json_decref(manifest);
    return ok;
}

static bool list_whole(void *list, const char *path, const char *name)
{
    const char *owner = name + strlen("models--"), *dashes = strstr(owner, "--");
    char *id = format_text("%.*s/%s", (int)(dashes - owner), owner, dashes + 2);
    bool ok = id && list_model(list, id, path, "whole_bytes");
    free(id);
    return ok;
}

json_t *inventory_list(void)
{
    struct hub_settings settings;
    json_t *list = json_object();
    bool ok = hub_settings_read(&settings) && (list || failure("out of memory")) &&
              visit_entries(settings.slices, "*", list_slices, list) &&
              visit_entries(settings.cache, "models--*--*", list_whole, list);
    hub_settings_free(&settings);
    if (!ok)
        json_decref(list);
    return ok ? list : NULL;
}

bool inventory_remove(const char *name)
{
    struct repository repository = {0};
    bool is_id = *name != '/';
    bool ok = is_id ? repository_open(&repository, name) : hub_settings_read(&repository.settings);
    char *slices = ok ? store_place(repository.settings.slices, name) : NULL;
    char *whole = slices && is_id ? format_text("%s/%s", repository.settings.cache, repository.folder) : NULL;
    ok = slices && tree_remove(slices) && (!is_id || (whole && tree_remove(whole)));
    free(slices);
    free(whole);
    repository_close(&repository);
    return ok;
}
